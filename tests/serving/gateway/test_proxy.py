"""What reaches a server, and what comes back, is what a proxy should pass on."""

import gzip
import json
import socket
import zlib
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ckptscope.checkpoint.host import procfs
from ckptscope.serving.gateway.conversations import key_of
from ckptscope.serving.gateway.usage import Usage
from support.gateway import model
from support.standin import MIB, wait_for

FORM = "application/x-www-form-urlencoded"


@pytest.fixture(scope="module")
def gateway(serve_for_module, api_model):
    edits = {"strip_params": ["top_k"], "set_params": {"n": 1}, "variants": {"terse": {"n": 2}}}
    return serve_for_module(
        {
            "plain": api_model(title="Plain", metadata={"window": 8}),
            "base": api_model(served_as="org/in ner", aliases=["alias"], adapters=["sql"]),
            "edited": api_model(**edits, unlisted=True),
            "asleep": api_model(),
        }
    )


def headers_seen(answer):
    return {name.lower(): value for name, value in answer["headers"]}


def metric(gateway, name, **labels):
    families = text_string_to_metric_families(gateway.ask("/metrics").decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == f"ckptscope_{name}" and s.labels == labels)


@pytest.mark.parametrize("prefix", ["", "/upstream/base"])
@pytest.mark.parametrize(
    ("asked", "known_as", "encoded"),
    [
        ("base", "org/in ner", "org%2Fin%20ner"),
        ("alias", "org/in ner", "org%2Fin%20ner"),
        ("sql", "sql", "sql"),
    ],
)
def test_the_server_gets_its_own_name_wherever_the_model_is_named(
    gateway, prefix, asked, known_as, encoded
):
    def form(name):
        head = "--x\r\nContent-Disposition: form-data; name="
        return f'{head}"file"\r\n\r\nmodel --x\r\n{head}"model"\r\n\r\n{name}\r\n--x--\r\n'

    path = f"{prefix}/x"
    assert json.loads(gateway.ask(path, {"model": asked})["body"]) == {"model": known_as}
    seen = gateway.ask(path, form(asked), Content_Type="multipart/form-data; boundary=x")
    assert seen["body"] == form(known_as)
    seen = gateway.ask(path, f"a=%20&model={asked}&b", Content_Type=FORM)
    assert seen["body"] == f"a=%20&model={encoded}&b"
    assert gateway.ask(f"{path}?a=%2F&model={asked}")["path"] == f"/x?a=%2F&model={encoded}"


def test_a_body_is_changed_only_as_the_settings_say(gateway):
    exact = '{ "model":"plain", "t":1.00, "é":[] }'.encode()
    assert gateway.ask("/x", exact)["body"].encode("latin-1") == exact
    for name, n in (("edited", 1), ("terse", 2)):
        seen = gateway.ask("/x", {"model": name, "top_k": 3, "n": 9, "seed": 4})
        assert json.loads(seen["body"]) == {"model": "edited", "n": n, "seed": 4}


def test_the_list_has_adapters_and_descriptions_and_no_unlisted_model(gateway):
    listed = {entry["id"]: entry for entry in gateway.ask("/v1/models")["data"]}
    assert [*listed] == ["plain", "base", "alias", "sql", "asleep"]
    assert (listed["plain"]["name"], listed["plain"]["meta"]) == ("Plain", {"window": 8})
    assert listed["sql"]["parent"] == "base"
    assert "edited" not in gateway.ask("/x", {"model": "?"}, 404)["error"]["message"]


@pytest.mark.parametrize(
    ("path", "location"),
    [
        ("/upstream/plain", "/upstream/plain/"),
        ("/upstream/plain?q=1", "/upstream/plain/?q=1"),
        ("/upstream/plain/redirect?to=http://HOST/docs/", "/upstream/plain/docs/"),
        ("/upstream/plain/redirect?to=https://HOST", "/upstream/plain/"),
        ("/upstream/plain/redirect?to=/docs/", "/upstream/plain/docs/"),
        ("/upstream/plain/redirect?to=/upstream/plain/x", "/upstream/plain/x"),
        ("/upstream/plain/redirect?to=docs/", "docs/"),
        ("/upstream/plain/redirect?to=http://localhost:1/x", "http://localhost:1/x"),
        ("/redirect?model=plain&to=http://HOST//x", "/x"),
        ("/redirect?model=alias&to=http://HOST/x", "/upstream/base/x"),
    ],
)
def test_a_redirect_leads_back_through_the_gateway(gateway, path, location):
    with gateway.open(path) as response:
        assert response.status in (307, 308) and response.headers["Location"] == location


def test_the_server_learns_the_clients_address_from_us_alone(gateway):
    forged = {"X_Forwarded_For": "192.0.2.1", "Forwarded": "for=192.0.2.1"}
    forged |= {"X_Real_IP": "192.0.2.1", "X_Forwarded_Proto": "192.0.2.1"}
    seen = gateway.ask("/upstream/plain/", **forged)
    assert "192.0.2.1" not in json.dumps(seen)
    assert headers_seen(seen)["x-forwarded-for"] == "127.0.0.1"
    assert headers_seen(seen)["x-forwarded-prefix"] == "/upstream/plain"


def test_a_body_arrives_decoded_or_with_the_header_that_says_how(gateway):
    body = b'{"model": "plain"}'
    packed = {"gzip": gzip.compress(body), "deflate": zlib.compress(body)}
    packed |= {"X-Gzip": gzip.compress(body[:5]) + gzip.compress(body[5:])}
    for encoding, data in [*packed.items(), ("deflate", zlib.compress(body, wbits=-15))]:
        seen = gateway.ask("/x", data, Content_Encoding=encoding)
        assert seen["body"] == body.decode() and "content-encoding" not in headers_seen(seen)
        gateway.ask("/x", data[:-6], 400, Content_Encoding=encoding)
    seen = gateway.ask("/x?model=plain", b"packed", Content_Encoding="br")
    assert (seen["body"], headers_seen(seen)["content-encoding"]) == ("packed", "br")
    gateway.ask("/x", b"packed", 415, Content_Encoding="br")


def test_a_small_body_that_would_fill_the_memory_is_refused(gateway):
    def peak():
        return procfs.memory_bytes(gateway.popen.pid, "VmHWM")

    before = peak()
    for filler, words in ((b"[]," * 10 * MIB, "JSON values"), (b" " * 200 * MIB, "max_body")):
        bomb = gzip.compress(b'{"model": "plain", "x": [%s0]}' % filler, 1)
        assert words in gateway.ask("/x", bomb, 413, Content_Encoding="gzip")["error"]["message"]
    assert peak() - before < 200 * MIB
    prose = {"model": "plain", "text": '\\", [{' * 500_000}  # marks within a string are no values
    assert json.loads(gateway.ask("/x", prose)["body"]) == prose


@pytest.mark.parametrize("cut", [False, True])
def test_an_http_1_0_client_can_tell_a_cut_stream_from_a_whole_one(gateway, tmp_path, cut):
    url, go = urlsplit(gateway.url), tmp_path / "go"
    with socket.create_connection((url.hostname, url.port), 60) as client:
        target = f"/upstream/plain/stream?hold={go}{'&cut=1' * cut}"
        client.sendall(f"GET {target} HTTP/1.0\r\n\r\n".encode())
        stream = client.makefile("rb")
        assert any(line.startswith(b"data: ") for line in stream)
        go.touch()
        if cut:
            with pytest.raises(ConnectionResetError):
                stream.read()
        else:
            assert b"completion_tokens" in stream.read()


def test_a_stored_response_is_found_by_its_id_alone(gateway):
    made = [gateway.ask("/v1/responses", {"model": name}) for name in ("plain", "base")]
    for response in made:
        assert gateway.ask(f"/v1/responses/{response['id']}") == response
        assert gateway.ask(f"/v1/responses/{response['id']}/cancel", b"") == response
        following = gateway.ask("/v1/responses", {"previous_response_id": response["id"]})
        assert following["pid"] == response["pid"]
    # This one passes the gateway by, as if an earlier gateway had passed it on.
    direct = gateway.connect()
    direct.port = gateway.row("base")["port"]
    direct.request("POST", "/v1/responses")
    unseen = json.load(direct.getresponse())
    assert gateway.ask(f"/v1/responses/{unseen['id']}") == unseen
    assert "No running server" in gateway.ask("/v1/responses/resp_0", None, 404)["error"]["message"]


def test_anthropics_clients_get_errors_in_their_own_shape(gateway):
    answer = gateway.ask("/v1/messages", {"model": "nobody"}, 404)
    assert (answer["type"], answer["error"]["type"]) == ("error", "not_found_error")


def test_the_metrics_have_times_and_tokens(gateway):
    def figures():
        counts = ("request_seconds_count", "first_token_seconds_count")
        return [
            *(metric(gateway, name, model="edited") for name in counts),
            *(metric(gateway, "tokens_total", model="edited", kind=k) for k in ("input", "output")),
        ]

    before = figures()
    gateway.ask("/stream", {"model": "edited"})
    made = gateway.ask("/v1/responses", {"model": "edited"})
    gateway.ask(f"/v1/responses/{made['id']}")
    wait_for(lambda: [b - a for a, b in zip(before, figures(), strict=True)] == [3, 1, 16, 8])


@pytest.mark.parametrize(
    ("answer", "counts"),
    [
        ('{"usage":{"prompt_tokens":120,"completion_tokens":34}}', (120, 34)),
        (
            '{"usage":{"cache_read_input_tokens":100,"input_tokens":20,"output_tokens":1}}\n\n'
            '{"usage":{"output_tokens":34}}',
            (120, 34),
        ),
        ('{"timings":{"cache_n":100,"prompt_n":20,"predicted_n":34}}', (120, 34)),
        (json.dumps({"usage": None, "text": '"usage":{"prompt_tokens":9}'}), (None, None)),
        ('{"input_tokens":9}', (None, None)),
    ],
)
def test_tokens_are_counted_however_the_answer_is_split(answer, counts):
    for step in (1, 7, 1000):
        usage = Usage([("content-type", "application/json")], 0)
        for start in range(0, len(answer), step):
            usage.see(answer[start : start + step].encode())
        assert tuple(map(usage.figures().get, ("input_tokens", "output_tokens"))) == counts


def test_the_first_token_is_the_first_text_and_not_the_first_event():
    usage = Usage([("Content-Type", "text/event-stream")], 0)
    usage.see(b'data: {"delta":{"role":"assistant","content":""}}\n\n')
    assert not usage.figures()
    usage.see(b'data: {"delta":{"content":"a"}}\n\n')
    assert usage.figures()["first_token_s"] > 0


def test_a_conversation_keeps_its_key_as_it_grows():
    def key(*texts, **headers):
        turns = [{"role": "user", "content": text} for text in texts]
        return key_of(headers, {"messages": [{"role": "system", "content": "Be brief"}, *turns]})

    assert key("one") == key("one", "two") != key("other")
    assert key("one", **{"X-Session-Id": "7"}) == key("other", **{"X-Session-Id": "7"})
    assert key_of({}, {"input": [1, 2]}) is key_of({}, {"messages": 3}) is None


def test_a_post_that_the_server_has_read_is_never_sent_again(serve):
    gateway = serve({"a": model()})
    gateway.ask("/upstream/a/")  # leaves a connection to be reused
    assert gateway.ask("/upstream/a/hang-up", b"x", 502)["error"]["code"] == "bad_gateway"
    assert gateway.ask("/upstream/a/")["hangups"] == 1
