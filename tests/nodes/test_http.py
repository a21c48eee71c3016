"""`http` nodes, against a server on loopback."""

import gzip
import json
import time
import zlib
from email.utils import formatdate
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

from sandrun.nodes.http.exchange import advice_on_status
from sandrun.process.no_proxy import is_exempt
from tests.support.server import Server, never_answer, reply


def request(url, **keys):
    node_keys = {key: keys.pop(key) for key in ("timeout", "on_error") if key in keys}
    return {"nodes": {"call": {"http": {"url": url, **keys}, **node_keys}}}


@pytest.mark.parametrize(
    ("route", "output"),
    [
        (reply(200, {"a": [1]}), {"a": [1]}),
        (reply(201, "[1]", Content_Type="text/plain"), "[1]"),
        (reply(200, "é".encode("latin-1"), Content_Type="text/plain; charset=latin-1"), "é"),
        (reply(204, Content_Type="application/json"), ""),
    ],
)
def test_2xx_gives_the_body_parsed_if_it_is_json(project, server, route, output):
    server.routes["/"] = route
    assert project.run({"nodes": {"call": {"http": server.url}}}).exits(0).output == output


@pytest.mark.parametrize(
    ("status", "retryable"), [(304, None), (401, False), (404, False), (408, True), (429, True), (503, True)]
)
def test_any_other_status_fails_and_is_sent_once(project, server, status, retryable):
    server.routes["/"] = reply(status, "" if status == 304 else "the reason")
    error = project.run(request(server.url)).exits(1).error
    assert (error["type"], error["retryable"], len(server.requests)) == ("HttpError", retryable, 1)
    assert f"answered {status}" in error["message"] and error["detail"] == (None if status == 304 else "the reason")


SPENT = {"x-ratelimit-remaining": "0"}


@pytest.mark.parametrize(
    ("status", "headers", "kind", "retryable", "seconds"),
    [
        (401, {"Retry-After": "60"}, "auth", False, None),
        (402, {}, "quota", False, None),
        (403, {"x-ratelimit-remaining": "7", "x-ratelimit-reset": "60"}, "auth", False, None),
        (403, {"Retry-After": "60"}, "rate_limit", True, 60),
        (403, {"Retry-After": "soon"}, "rate_limit", True, None),
        (403, {**SPENT, "x-ratelimit-reset": "{in_a_minute}"}, "rate_limit", True, 60),
        (429, {**SPENT, "x-ratelimit-reset": "60"}, "rate_limit", True, 60),
        (429, {**SPENT, "x-ratelimit-reset": "600", "Retry-After": "60"}, "rate_limit", True, 60),
        (429, {"x-ratelimit-remaining": "7", "x-ratelimit-reset": "60"}, "rate_limit", True, None),
        (404, {**SPENT, "x-ratelimit-reset": "60"}, "request", False, None),
        (409, {}, None, False, None),
        (304, {}, None, None, None),
        (503, {"Retry-After": "60"}, "server", True, 60),
    ],
)
def test_the_status_and_the_headers_give_the_kind_and_the_reset(status, headers, kind, retryable, seconds):
    now = time.time()
    headers = httpx.Headers({name: value.format(in_a_minute=int(now) + 60) for name, value in headers.items()})
    advice = advice_on_status(status, headers)
    assert (advice.get("kind"), advice["retryable"]) == (kind, retryable)
    assert advice.get("retry_at") == (seconds and pytest.approx(now + seconds, abs=30))
    assert bool(advice.get("hint")) == bool(kind) and "model" not in advice.get("hint", "")


def test_retry_after_is_passed_on_in_seconds(project, server):
    server.routes["/seconds"] = reply(429, Retry_After="7")
    server.routes["/date"] = reply(503, Retry_After=formatdate(time.time() + 5000, usegmt=True))
    assert project.run(request(f"{server.url}/seconds")).exits(1).error["retry_after"] == 7
    assert 4000 < project.run(request(f"{server.url}/date")).exits(1).error["retry_after"] <= 5000


def test_json_that_is_not_valid_fails(project, server):
    server.routes["/"] = reply(200, '{"cut', Content_Type="application/json")
    assert "JSON that is not valid" in project.run(request(server.url)).exits(1).err


def test_credentials_follow_a_redirect_only_within_the_origin(project, server):
    headers = {"Authorization": "Bearer abc", "X-Api-Key": "def", "Cookie": "c=ghi", "Accept": "text/x"}
    with Server() as other:
        server.routes["/one"] = reply(302, Location="/two", Set_Cookie="session=jkl")
        server.routes["/two"] = reply(307, Location=f"{other.url}/three")
        other.routes["/three"] = reply(302, Location="/four")
        assert project.run(request(f"{server.url}/one", headers=headers)).exits(0).output == "ok"
    assert (server.requests[1].headers["authorization"], server.requests[1].headers["x-api-key"]) == (
        "Bearer abc",
        "def",
    )
    for received in other.requests:
        assert not {"authorization", "x-api-key", "cookie"} & set(received.headers)
        assert received.headers["accept"] == "text/x"
    assert len(other.requests) == 2


def test_a_body_with_a_secret_does_not_follow_to_another_origin(project, server):
    with Server() as other:
        server.routes["/"] = reply(307, Location=other.url)
        workflow = request(server.url, method="POST", json={"key": "{{ env.API_KEY }}"})
        assert "holds a secret" in project.run(workflow, env={"API_KEY": "hunter2-hunter2"}).exits(1).err
    assert other.requests == []


@pytest.mark.parametrize(
    ("status", "message"), [(301, "following would drop the request"), (307, "more than 10 times")]
)
def test_a_redirect_that_leads_nowhere_fails(project, server, status, message):
    server.routes["/"] = reply(status, Location="/")
    assert message in project.run(request(server.url, method="post", body="x")).exits(1).err


@pytest.mark.slow
def test_a_body_that_drips_past_the_timeout(project, server):
    def drip(handler):
        handler.begin(200, {})
        while not handler.server.closing.wait(0.05):
            handler.wfile.write(b".")

    server.routes["/"] = drip
    error = project.run(request(server.url, timeout=1)).exits(1).error
    assert (error["type"], error["retryable"]) == ("NodeTimeoutError", True)


def endless(handler):
    handler.begin(200, {})
    while True:
        handler.wfile.write(bytes(2**20))


def announced(handler):
    handler.begin(200, {"Content-Length": str(2**40)})
    never_answer(handler)


def compressed(handler):
    reply(200, gzip.compress(bytes(65 * 2**20), 1), Content_Encoding="gzip")(handler)


@pytest.mark.parametrize("route", [endless, announced, compressed])
def test_a_body_past_the_size_limit(project, server, route):
    server.routes["/"] = route
    assert "passes the limit of 64 MiB" in project.run(request(server.url, timeout=100)).exits(1).err


def test_values_in_the_url_the_query_headers_and_json_stay_data(project, server):
    value, template = 'a b&c=d/../e?f#g"é', "{{ inputs.v }}"
    keys = {"query": {"q": template, "n": [1, True]}, "headers": {"X-V": template}, "json": {"v": template, "n": 1}}
    workflow = {"inputs": {"v": {}}, **request(f"{{{{ env.BASE }}}}/{template}?own={template}", method="PUT", **keys)}
    project.run(workflow, "-i", f"v={value}", env={"BASE": f"{server.url}/api"}).exits(0)
    (got,) = server.requests
    assert urlsplit(got.target).path == "/api/a%20b%26c%3Dd%2F..%2Fe%3Ff%23g%22%C3%A9"
    assert parse_qs(urlsplit(got.target).query) == {"own": [value], "q": [value], "n": ["1", "true"]}
    assert got.headers["x-v"].encode("latin-1").decode() == value
    assert (json.loads(got.body), got.headers["content-type"]) == ({"v": value, "n": 1}, "application/json")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"headers": {"X-V": "{{ 'a\\r\\nX-Evil: 1' }}"}}, "line break"),
        ({"url": "{{ env.BASE }}/a/{{ '..' }}/b"}, "would change the URL's path"),
        ({"url": "file:///etc/hostname"}, "not a valid http"),
    ],
)
def test_a_value_that_cannot_stay_data_sends_nothing(project, server, keys, message):
    assert message in project.run(request(**{"url": server.url, **keys}), env={"BASE": server.url}).exits(1).err
    assert server.requests == []


def test_of_a_url_only_scheme_and_host_are_shown_or_stored(project, server):
    server.routes["/hooks/PRIVATE-PATH"] = reply(404, "Cannot GET /hooks/PRIVATE-PATH")
    url = server.url.replace("//", "//user:PRIVATE@") + "/hooks/PRIVATE-PATH?PRIVATE"
    workflow = {"env": {"COPY": "{{ env.HOOK }}"}, **request("{{ env.HOOK }}", headers={"X-Auth": "PRIVATE"})}
    ran = project.run(workflow, "-v", env={"HOOK": url}).exits(1)
    assert f"GET {server.url} answered 404" in ran.err
    assert "PRIVATE" not in ran.out + ran.err + project.everything_recorded()


@pytest.mark.slow
def test_a_post_that_timed_out_is_not_sent_again_without_force(project, server):
    server.routes["/"] = never_answer
    project.run(request(server.url, method="POST", timeout=4)).exits(1)
    assert "would repeat call" in project.resume().exits(2).err
    assert len(server.requests) == 1
    del server.routes["/"]
    project.resume("--force").exits(0)
    assert len(server.requests) == 2


def test_a_post_that_never_connected_is_sent_on_resume(project):
    with Server(listening=False) as server:
        error = project.run(request(server.url, method="POST")).exits(1).error
        assert "could not connect: Connection refused" in error["message"]
        assert (error["kind"], error["retryable"]) == ("network", True)
        server.listen()
        project.resume().exits(0)
    assert len(server.requests) == 1


def test_a_post_in_finally_is_not_sent_twice_for_the_same_ending(project, server):
    server.routes["/"] = reply(500)
    project.run({"nodes": {"a": {"run": "true"}}, "finally": request(server.url, method="POST")["nodes"]}).exits(1)
    assert "would repeat call" in project.resume().exits(2).err
    assert len(server.requests) == 1


def test_a_post_in_finally_reports_each_attempt(project, server):
    notify = request(server.url, method="POST", body="{{ run.attempt }}")["nodes"]
    project.run({"nodes": {"a": {"run": "false"}}, "finally": notify}).exits(1)
    project.resume().exits(1)
    assert [each.body for each in server.requests] == [b"1", b"2"]


ROWS = "".join(f"row {number}\n" for number in range(20_000))
PACKED = gzip.compress(ROWS.encode())


def outcomes(project, server, routes, **keys):
    """Each route's output or error message, from one run."""
    server.routes = {f"/{index}": route for index, route in enumerate(routes)}
    # One more item, which succeeds: a fan-out in which all fail is not continued.
    call = {"for_each": f"range({len(routes) + 1})", "on_error": "continue"}
    call["http"] = {"url": f"{server.url}/{{{{ item }}}}", **keys}
    results = project.run({"nodes": {"call": call}}).exits(0).nodes["call"]["runs"]
    items = (results[f"call[{index}]"] for index in range(len(routes)))
    return [each["error"]["message"] if each["error"] else each["output"] for each in items]


def test_a_body_is_unpacked_whole(project, server):
    bodies = [
        ("gzip", PACKED),
        ("gzip", gzip.compress(ROWS[:9].encode()) + gzip.compress(ROWS[9:].encode()) + bytes(3)),
        ("deflate", zlib.compress(ROWS.encode())),
        ("deflate", zlib.compress(ROWS.encode(), wbits=-15)),
        ("deflate, GZIP", gzip.compress(zlib.compress(ROWS.encode()))),
    ]
    routes = [reply(200, body, Content_Encoding=coding) for coding, body in bodies]
    assert outcomes(project, server, routes) == [ROWS] * len(routes)


def test_a_body_that_is_not_whole_or_not_readable_fails(project, server):
    cases = {
        reply(200, PACKED[:4000], Content_Encoding="gzip"): "cut short",
        reply(200, PACKED[:-4], Content_Encoding="gzip"): "cut short",
        reply(200, zlib.compress(ROWS.encode())[:4000], Content_Encoding="deflate"): "cut short",
        reply(200, "packed", Content_Encoding="br"): "compressed with br",
        reply(200, "half", Content_Length="8"): "without sending complete message body",
        reply(206, "half"): "only a part",
        reply(503, PACKED[:4000], Content_Encoding="gzip"): "503 Service Unavailable",
        reply(200, b'"caf\xe9"', Content_Type="application/json"): "cannot be read as utf-8",
        reply(200, b"\x81", Content_Type="text/plain; charset=shift_jis"): "cannot be read as shift_jis",
        reply(200, "text", Content_Type="text/plain; charset=unheard-of"): "cannot be read as unheard-of",
    }
    for message, got in zip(cases.values(), outcomes(project, server, list(cases)), strict=True):
        assert message in got


def test_bytes_that_are_not_text_are_handed_on_unchanged(project, server):
    server.routes["/"] = reply(200, b"caf\xe9")
    nodes = {"a": {"http": server.url}, "b": {"stdin": "{{ nodes.a.output }}", "run": "od -An -tx1"}}
    assert project.run({"nodes": nodes}).exits(0).output.split() == ["63", "61", "66", "e9"]


def test_a_body_is_sent_in_the_charset_that_its_header_names(project, server):
    headers = {"content-type": "text/plain; charset=ISO-8859-1"}
    project.run(request(server.url, method="PUT", headers=headers, body="é")).exits(0)
    assert (
        "cannot be written in iso-8859-1"
        in project.run(request(server.url, method="PUT", headers=headers, body="€")).err
    )
    assert [each.body for each in server.requests] == [b"\xe9"]


def test_only_a_redirect_that_keeps_or_confirms_the_request_is_followed(project, server):
    cases = {
        reply(302, Location="/elsewhere"): "would drop the request",
        reply(303, Location="/users/sign_in?next=x"): "login page",
        reply(307, Location="/login"): "login page",
        reply(303, Location="/issues/login-is-slow"): "ok",
        reply(308, Location="/elsewhere"): "ok",
    }
    for message, got in zip(cases.values(), outcomes(project, server, list(cases), method="POST"), strict=True):
        assert got == "ok" if message == "ok" else message in got
    assert "login page" in outcomes(project, server, [reply(302, Location="/login")])[0]


@pytest.mark.parametrize(
    ("url", "covering", "others"),
    [
        ("http://10.1.2.3:81", ["*", "10.0.0.0/8", "::1/128, 10.1.2.3", "10.1.2.3:81"], ["10.1.2.3:80", "2.3", "::/0"]),
        ("http://[fd00::1]", ["fd00::/8", "fd00::1", "[fd00::1]", "[fd00::1]:80"], ["::1", "[", "0.0.0.0/0"]),
        (
            "https://api.example.test",
            ["example.test", ".example.test", "*.EXAMPLE.test.", "a b api.example.test:443", "https://example.test/"],
            ["", "ample.test", "http://example.test", "example.test:80", "."],
        ),
    ],
)
def test_the_forms_of_no_proxy(url, covering, others):
    assert [entry for entry in covering + others if is_exempt(httpx.URL(url), entry)] == covering


def test_a_proxy_is_used_unless_no_proxy_covers_the_host(project, server):
    with Server() as proxy:
        for no_proxy in ("::1/128", "::1/128,127.0.0.0/8"):
            project.run(request(server.url), env={"HTTP_PROXY": proxy.url, "NO_PROXY": no_proxy}).exits(0)
    assert ([each.target for each in proxy.requests], len(server.requests)) == ([f"{server.url}/"], 1)
    ran = project.run(request(server.url), env={"HTTP_PROXY": "odd://user:PRIVATE@127.0.0.1"}).exits(1)
    assert "proxy variables are not usable" in ran.err and "PRIVATE" not in ran.err
