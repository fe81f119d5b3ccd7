"""Field numbers and values of CRIU's images, from its `images/*.proto`."""

FILES = "files.img"

REGULAR, PIPE, INET, UNIX, TTY = 1, 2, 4, 5, 11  # fd_types
TYPE, ID, AS_REGULAR, AS_INET, AS_UNIX, AS_PIPE = 1, 2, 3, 4, 16, 18  # file_entry
FD_FILE, FD_TYPE, FD_NUMBER = 1, 3, 4  # fdinfo_entry
REG_ID, REG_FLAGS, REG_POSITION, REG_OWNER, REG_NAME = 1, 2, 3, 5, 6  # reg_file_entry
REG_SIZE, REG_MODE = 8, 10
INET_FAMILY, INET_TYPE, INET_STATE, INET_PORT = 3, 4, 6, 7  # inet_sk_entry
INET_ADDRESS, INET_OPTIONS, INET_V6_ONLY, OPTION_REUSES_PORT = 11, 14, 15, 17
INET_INODE, INET_PROTOCOL, INET_PEER_PORT, INET_PEER_ADDRESS, INET_SHUTDOWN = 2, 5, 8, 12, 19
UNIX_INODE, UNIX_TYPE, UNIX_NAME, UNIX_FOLDER, UNIX_DELETED = 2, 3, 11, 14, 15  # unix_sk_entry
PIPE_ID, PIPE_FLAGS = 2, 3  # pipe_entry
PID, GROUP, SESSION, THREADS = 1, 3, 4, 5  # pstree_entry
REMAP_FROM = 1  # remap_file_path_entry
STREAM_UNREAD, STREAM_RECEIVE_END, STREAM_UNACKNOWLEDGED = 1, 2, 3  # tcp_stream_entry
STREAM_SEND_END, STREAM_UNSENT = 4, 12
TCP_ESTABLISHED, TCP_CLOSE, TCP_LISTEN = 1, 7, 10
SHUT_BOTH = 3  # sk_shutdown
PARENT = 2  # pstree_entry
PAGES_ID = 1  # pagemap_head
RUN_ADDRESS, RUN_SHORT_COUNT, RUN_FLAGS, RUN_COUNT, RUN_PRESENT = 1, 2, 4, 5, 4  # pagemap_entry
AREAS, AREA_START, AREA_END, AREA_PROTECTION, AREA_FLAGS, AREA_STATUS = (
    14,
    1,
    2,
    5,
    6,
    7,
)  # mm_entry
PLAIN_MEMORY, HEAP = 1 | 1 << 9, 1 << 5  # a vma_entry's status: regular, anonymous and private
THREAD_CORE, RSEQ, RSEQ_ADDRESS = 5, 15, 1  # core_entry
