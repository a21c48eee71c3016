"""The credentials that are guessed in code, in a tool's output and in a raw stream."""

import json
import random
import textwrap
from base64 import b64encode

import pytest

from sandrun.masking.free_text import credentials_in_text, without_credentials

SECRET = "q8Zr2mX7vK4p"
MASK = "***[secret:guessed]"

QUOTINGS = {
    "plain": str,
    "in a stream": lambda text: json.dumps({"content": f"DEBUG=true\n{text}\nPORT=8080", "id": 1}),
    "in a stream, twice": lambda text: json.dumps({"arguments": json.dumps({"text": text})}),
}
LINE_FORMS = {
    "bare": "{line}",
    "cat -n": "{number:6}\t{line}",
    "arrow": "{number:6}→{line}",
    "dot": "{number}. {line}",
    "grep": "/home/ann/Projects/shop/deploy/key.pem:{number}:{line}",
    "grep's context": "deploy/id_rsa-{number}-{line}",
    "labelled": "  Line {number}: {line}",
    "diff": "+{line}",
    "indented, with CRLF": "        {line}\r",
    "source code": '    "{line}\\n" +',
    "log": "2030-01-02T03:04:05Z [debug] {line}",
}
HEADERS = {
    "RSA PRIVATE KEY": ["Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,0123456789ABCDEF0123456789ABCDEF", ""],
    "OPENSSH PRIVATE KEY": [],
    "PGP PRIVATE KEY BLOCK": ["Version: Some Program 2", "Comment: Somebody's key", ""],
}


def base64_lines(seed):
    generator = random.Random(seed)
    return textwrap.wrap(b64encode(generator.randbytes(generator.randrange(200, 400) * 3 + 1)).decode(), 64)


def block(label, body):
    return [f"-----BEGIN {label}-----", *HEADERS.get(label, []), *body, f"-----END {label}-----"]


def printed(lines, form):
    return "\n".join(LINE_FORMS[form].format(number=number, line=line) for number, line in enumerate(lines, 1))


def readable(body, text):
    """A leading plus sign may stay, and so may a last line of one byte."""
    return [line for line in body if len(line) > 4 and line[-7:] in text]


@pytest.mark.slow
@pytest.mark.parametrize("form", LINE_FORMS)
def test_a_private_key_is_masked_whatever_surrounds_its_lines_and_whichever_end_is_cut(form):
    for seed in range(20):
        for label in HEADERS:
            lines = block(label, body := base64_lines(seed))
            for part in (lines, lines[:-3], lines[6:]):
                for quoted in QUOTINGS.values():
                    assert readable(body, without_credentials(quoted(printed(part, form)))) == []


@pytest.mark.parametrize("form", LINE_FORMS)
def test_only_the_keys_own_text_is_masked(form):
    certificate = block("CERTIFICATE", base64_lines(1))
    key = [line.replace("+", "A") for line in base64_lines(2)]
    lines = [*certificate, *block("RSA PRIVATE KEY", key), "done", *certificate]
    masked = [MASK if line in key else line for line in lines]
    assert without_credentials(printed(lines, form)) == printed(masked, form)


def test_an_excerpt_that_begins_inside_a_line_of_a_key_shows_none_of_it():
    text = "\n".join(block("PRIVATE KEY", body := base64_lines(5)))
    for cut in range(50, 250):
        assert readable(body, without_credentials(f"...{text[cut:]}")) == []


@pytest.mark.parametrize("separator", [" ", ""])
def test_a_private_key_on_one_line_is_masked(separator):
    body = base64_lines(3)
    assert readable(body, without_credentials(separator.join(block("PRIVATE KEY", body)))) == []


@pytest.mark.parametrize(
    "code",
    [
        "API_KEY=@",
        'export SHOP_API_KEY="@"',
        "pwd='@'",
        ".env:3:SHOP_API_KEY=@",
        "./.env:SHOP_API_KEY=@",
        "Line 3: S3_SECRET_KEY: @",
        "API_KEY=`@`",
        "API_KEY ?= @",
        "password:\t@",
        'os.environ["API_KEY"] = "@"',
        "ENV['API_KEY'] ||= '@'",
        'os.environ.setdefault("API_KEY", "@")',
        'os.getenv("DB_PASSWORD") or "@"',
        'process.env.API_KEY ?? "@"',
        'API_KEY: str = "@"',
        'api_key: Final[str | None] = "@"',
        'const API_KEY: &\'static str = "@";',
        'apiKey := "@"',
        'var apiKey string = "@"',
        'char api_key[] = "@";',
        '#define API_KEY "@"',
        "'client_secret' => '@',",
        'token <- "@"',
        'SECRET = b"@"',
        'SECRET = """@"""',
        'password = SecretStr("@")',
        'API_KEY = (\n    "@"\n)',
        'if token == "@":',
        "src/config.py:12:API_KEY: str = '@'",
        '{"apiKey":"@","user":"ann"}',
        '{"name": "API_KEY", "value": "@"}',
        "     7\t- name: API_KEY\n     8\t  value: @",
        '<add key="ApiKey" value="@"/>',
        "<password>@</password>",
        "ENV API_KEY @",
        "deploy --api-key @ --region eu",
        "curl -u ann:@ https://example.invalid",
        "Authorization: token @",
        '{"authorization": "bearer @"}',
    ],
)
def test_a_secret_in_code_is_masked_and_nothing_beside_it(code):
    for quoted in QUOTINGS.values():
        assert without_credentials(quoted(code.replace("@", SECRET))) == quoted(code.replace("@", MASK))


def test_a_quoted_password_is_masked_whole():
    assert without_credentials('password = "x7k(K2q;m9Zr<4w"') == f'password = "{MASK}"'


@pytest.mark.parametrize("login", [b"ann:secret", b"user:pass", b"api-key-0123456789:", b":only-a-token"])
@pytest.mark.parametrize("code", ["Authorization: Basic @", 'headers = {"Authorization": "basic @"}'])
def test_a_basic_login_is_masked(code, login):
    assert without_credentials(code.replace("@", b64encode(login).decode())) == code.replace("@", MASK)


def test_ordinary_code_stays_readable():
    code = """
        api_key: str = load_from_vault()
        token := nextTokenOfPage
        commit = "8329540d55aa0c8329540d55aa0c8329540d55aa"
        call(token=token, commit="8329540d55aa0c8329540d55aa0c8329540d55aa")
        {"input_tokens": 5, "uuid": "550e8400-e29b-41d4-a716-446655440000"}
        os.environ["API_KEY"] = os.environ["OTHER_KEY_V2"]
        secret = vault.read("prod/database-2024")
        Basic authentication, basic understanding, and a token bucket
        docker run -u 1000:1000 --name 8329540d55aa --cache-key 8329540d55aa
        <revision>8329540d55aa</revision>
        HEADER = "-----BEGIN RSA PRIVATE KEY-----"
        key, err := x509.ParsePKCS1PrivateKey(block.Bytes)
        return isRsaKey
        FOOTER = "-----END RSA PRIVATE KEY-----"
    """
    for quoted in QUOTINGS.values():
        assert without_credentials(quoted(code)) == quoted(code)


def test_masking_twice_changes_nothing_more():
    text = printed([f'API_KEY: str = "{SECRET}"', *block("PGP PRIVATE KEY BLOCK", base64_lines(4))], "cat -n")
    assert without_credentials(once := without_credentials(text)) == once


def test_what_is_learnt_from_a_stream_is_the_bare_secret():
    assert list(credentials_in_text(json.dumps(f'A_TOKEN="{SECRET}"\nB=1'))) == [("guessed", SECRET)]
