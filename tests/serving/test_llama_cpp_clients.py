"""A real llama.cpp server behind a file in llama-swap's form, as its users would reach it."""

import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from support.browser import chromium
from support.gateway import Gateway
from support.llama_cpp import TOKENS, answer, models, needs_llama_cpp
from support.standin import wait_for

FILE = """\
healthCheckTimeout: 90
logLevel: info
apiKeys: ["${env.FRONT_DOOR}"]
cors_origins: ["${env.CHAT_PAGE}"]
macros:
  llama: >
    llama-server --port ${PORT}
    # --ctx-size 4096
    --ctx-size 512 --threads 1
models:
  "a":
    cmd: |
      ${llama}
      --model ${env.WEIGHTS}/${MODEL_ID}/small.gguf  # random weights
    cmdStop: kill ${PID}
    aliases: [gpt-4o-mini, claude-haiku]
    filters: {stripParams: "top_k", setParams: {temperature: 0, cache_prompt: false}}
  "b":
    cmd: ${llama} --model ${env.WEIGHTS}/b/small.gguf --port 9999
    proxy: http://127.0.0.1:9999
  "wrong":
    cmd: ${llama} --model ${env.WEIGHTS}/models.yaml
"""
CHAT_IN_A_PAGE = """async ([url, key, max_tokens]) => {
    const messages = [{role: "user", content: "w1 w2"}];
    const response = await fetch(`${url}/v1/chat/completions`, {
        method: "POST",
        headers: {Authorization: `Bearer ${key}`, "Content-Type": "application/json"},
        body: JSON.stringify({model: "a", max_tokens, messages}),
    });
    return (await response.json()).choices[0].message.content;
}"""


class FromFile(Gateway):
    def configure(self, text):
        self.file.write_text(text)


class Blank(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


@pytest.fixture
def chat_page():
    with HTTPServer(("127.0.0.1", 0), Blank) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@needs_llama_cpp
def test_openai_anthropic_and_a_browser_get_the_same_answer(world, serve, chat_page):
    import anthropic
    import openai
    from playwright.sync_api import Error, expect

    world.faults("no-nvml")
    models(world.folder, "ab", 64)
    env = {"FRONT_DOOR": "secret", "WEIGHTS": str(world.folder), "CHAT_PAGE": chat_page}
    gateway = FromFile(world, FILE, env=env)
    options = {"api_key": "secret", "max_retries": 0}

    client = openai.OpenAI(base_url=f"{gateway.url}/v1", **options)
    text = "".join(answer(client, "gpt-4o-mini"))
    assert len(text.split()) == TOKENS and "".join(answer(client, "b")) != text
    made = client.responses.create(model="a", input="w1 w2", max_output_tokens=TOKENS)
    assert made.output_text == text
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="${env.FRONT_DOOR}").models.list()

    port = gateway.ask("/status", X_Api_Key="secret")["models"]["a"]["port"]
    round_us = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", **options)
    with pytest.raises(openai.AuthenticationError):
        answer(round_us, "a")

    client = anthropic.Anthropic(base_url=gateway.url, **options)
    assert "claude-haiku" in [each.id for each in client.models.list()]
    asked = {"max_tokens": TOKENS, "messages": [{"role": "user", "content": "w1 w2"}]}
    whole = client.messages.create(model="claude-haiku", **asked)
    with client.messages.stream(model="claude-haiku", **asked) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text == text
    with pytest.raises(anthropic.NotFoundError):
        client.messages.create(model="nobody", **asked)

    served = wait_for(lambda: (found := gateway.events("request", model="a"))[3:] and found)
    assert [each["output_tokens"] for each in served] == [TOKENS] * 4
    prompt = whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    assert {each["input_tokens"] for each in served} == {prompt}
    assert ["first_token_s" in each for each in served] == [True, False, False, True]

    with chromium() as browser:
        page = browser.new_page(http_credentials={"username": "", "password": "secret"})
        page.goto(chat_page)
        assert page.evaluate(CHAT_IN_A_PAGE, [gateway.url, "secret", TOKENS]) == text
        page.goto(chat_page.replace("127.0.0.1", "localhost"))  # another origin
        with pytest.raises(Error, match="Failed to fetch"):
            page.evaluate(CHAT_IN_A_PAGE, [gateway.url, "secret", TOKENS])
        page.goto(f"{gateway.url}/upstream/a")
        props = page.evaluate("fetch('./props').then(response => response.json())")
        assert props["default_generation_settings"]["n_ctx"] == 512
        page.goto(gateway.url)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        page.get_by_label("Load wrong", exact=True).click()
        expect(page.locator("#models pre")).to_contain_text("invalid magic")
        page.screenshot(path=world.folder / "page.png", full_page=True)
