cmake_minimum_required(VERSION 3.18)
project(ckptscope C)

option(CKPTSCOPE_WERROR "Treat warnings as errors" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(.)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra $<$<BOOL:${CKPTSCOPE_WERROR}>:-Werror> -U_FORTIFY_SOURCE)

# -z now: lazy binding would enter the loader inside a phase. nodelete: libcuda points into us.
# By their sonames: before glibc 2.34 dlsym and pthread_create live there, wherever they do here.
add_link_options(-Wl,-z,now,-z,nodelete,-z,defs,--no-as-needed)
link_libraries(-l:libdl.so.2 -l:libpthread.so.0)

file(GLOB sources CONFIGURE_DEPENDS */*.c)
list(FILTER sources EXCLUDE REGEX "(staging/transfer|guard/from_outside)\\.c$")
add_library(common OBJECT ${sources})
set_source_files_properties(direct/contexts.c PROPERTIES
    OBJECT_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/direct/kernels.ptx)

add_library(ckptscope SHARED staging/transfer.c $<TARGET_OBJECTS:common>)
install(TARGETS ckptscope LIBRARY DESTINATION ckptscope)

# `sweep` measures the floor with a build that can discard its own workload's data.
add_library(floor SHARED staging/transfer.c $<TARGET_OBJECTS:common>)
target_compile_definitions(floor PRIVATE CKPTSCOPE_FLOOR)
set_target_properties(floor PROPERTIES OUTPUT_NAME ckptscope LIBRARY_OUTPUT_DIRECTORY floor)
install(TARGETS floor LIBRARY DESTINATION ckptscope/floor)

# Clients ask the kernel module about a process in the guard's way, also if it has no shim.
add_library(survey MODULE guard/from_outside.c guard/survey.c)
install(TARGETS survey LIBRARY DESTINATION ckptscope)
