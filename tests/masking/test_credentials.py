"""Which values are taken for secrets, and how the masker spells and restores them."""

import json
import random
from base64 import b64encode, encodebytes

import pytest

from sandrun.masking import MaskedStream, Masker, MissingSecret, is_rotatable, labels_in
from sandrun.resume.format_1_digests import Format1Masks

RANDOM = "dummyA7k2Qz91xw"
PHRASE = "correct-horse"


def masker_of(**variables):
    masker = Masker()
    masker.add_variables(variables, [])
    return masker


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "@") for name in ("MYSQL_PWD", "SSH_PASSPHRASE", "PGPASSWORD", "DB_PASS", "API_KEY2", "apiKey")),
        *((name, "@") for name in ("githubToken", "TOKEN_2", "SECRET_KEY_BASE", "api-key", "API_KEY_PROD", "SSHPASS")),
        ("AUTHORIZATION", "Bearer @"),
        ("HEADER", "Authorization: Bearer @"),
        ("REMOTE", "https://@@example.invalid/r.git"),
        ("DATABASE_URL", "postgres://app:@@db/main"),
        ("CACHE", "redis://:@@db"),
        ("INDEXES", "https://b:@@one.invalid https://a:another-one@two.invalid"),
        ("JDBC", "jdbc:postgresql://db/main?user=app&password=@&ssl=true"),
        ("CONNECTION", "Server=db;Uid=app;PWD=@;Encrypt=yes"),
        ("STORAGE", "AccountName=app;AccountKey=@;EndpointSuffix=example.invalid"),
        ("LIBPQ", "host=db password='@' user=app"),
        ("JAVA_OPTS", "-Xmx1g -Ddb.password=@ -ea"),
        ("OTEL_HEADERS", "team=a,api-key=@,b=c"),
        ("CONFIG", '{"dbs": [{"login": {"clientSecret": "@"}}]}'),
        ("CONFIG", '[{"name": "API_KEY", "value": "@"}]'),
        ("CONFIG", json.dumps({"inner": json.dumps({"url": "amqp://app:@@broker"})})),
    ],
)
def test_a_credential_is_found_by_its_name_or_place(name, value):
    masker = masker_of(**{name: value.replace("@", PHRASE, 1)})
    assert PHRASE not in (masked := masker.mask_text(f"<{PHRASE}>"))
    assert masker.unmask(masked) == f"<{PHRASE}>"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("DEPLOY_KEY", RANDOM, RANDOM),
        ("APP_KEY", "550e8400-e29b-41d4-a716-446655440000", "550e8400-e29b-41d4-a716-446655440000"),
        ("DB_PASSWORD", "x7$Kq2", "x7$Kq2"),
        ("DB_PASSWORD", "xkqjzmwpv", "xkqjzmwpv"),
        ("ANYTHING", f"ghp_{RANDOM}{RANDOM}", f"ghp_{RANDOM}{RANDOM}"),
        ("ALERTS", f"https://hooks.example.invalid/services/T0/B0/{RANDOM}", RANDOM),
        ("TEAM_WEBHOOK", "https://example.invalid/in/abc", "https://example.invalid/in/abc"),
        ("BLOB", f"https://example.invalid/file?se=2030&sig={RANDOM}", RANDOM),
        ("REMOTE", f"https://{RANDOM}:x-oauth-basic@example.invalid", RANDOM),
        ("DATABASE", "db://app:p%40ss%2Fword@host", "p@ss/word"),
        ("DATABASE", "db://app:p@ss-word@host", "p@ss-word"),
        ("AUTHORIZATION", f"Basic {b64encode(b'app:pass-phrase').decode()}", "pass-phrase"),
    ],
)
def test_other_credentials_are_found_by_their_looks(name, value, secret):
    assert masker_of(**{name: value}).mask_text(secret).startswith(f"***[secret:{name}")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("POSTGRES_PASSWORD", word) for word in ("postgres", "Password", "changeme", "true", "123456")),
        *(("JIRA_KEY", key) for key in ("PROJ-1234", "INFRASTRUCTURE-123456", "my-org_my-project", "userProfileName")),
        *(("S3_KEY", file) for file in ("reports/2024-01-05.csv", f"{RANDOM}.tar.gz", "build-x86_64-py311-v2")),
        ("CACHE_KEY", "linux-node-18-9f86d081884c7d659a2feaa0c55ad015"),
        ("PWD", f"/home/{RANDOM}"),
        ("OLDPWD", f"/home/{RANDOM}"),
        ("TOKEN_FILE", RANDOM),
        ("MAX_TOKENS", "10000000"),
        ("SECRET_NAME", "prod/database-login"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/robot.json"),
        ("SSH_AUTH_SOCK", f"/tmp/ssh-{RANDOM}/agent"),
        ("DATABASE_URL", "postgres://postgres:postgres@db/main?sslmode=verify-full"),
        ("REMOTE", "ssh://git@example.invalid/team/webhooks.git"),
        ("TASK", "Explain Basic authentication and the Bearer scheme"),
        ("ISSUE", '{"key": "PROJ-1234", "author": "somebody-else", "nextPageToken": "page-number-2"}'),
    ],
)
def test_ordinary_values_are_left_alone(name, value):
    assert masker_of(**{name: value}).mask_text(value) == value


def test_only_what_is_explicitly_a_password_token_or_api_key_may_rotate():
    explicit = ["DB_PASSWORD", "MYSQL_PWD", "GH_TOKEN", "API_KEY2", "apiKey", "token", "password", "API_KEY_PROD"]
    others = ["KEY", "ISSUE_KEY", "SECRET", "DATABASE_URL", "CREDENTIALS", "MAX_TOKENS", "TOKEN_FILE", "PWD", "user"]
    others += ["PAGE_TOKEN", "TOKEN_BUDGET", "FIRST_PASS", "pass", ""]
    assert list(filter(is_rotatable, [*explicit, *others])) == explicit


def test_an_overruled_guess_is_not_masked_but_its_old_masks_are_restored():
    masker = masker_of(A_TOKEN="value-01", B_TOKEN="value-02", C_TOKEN="value-02")
    masker.add_variables({"D_TOKEN": "value-03"}, ["D_TOKEN"])
    masker.overrule(["A_TOKEN", "B_TOKEN", "D_TOKEN"])
    assert masker.mask_text("value-01 value-02 value-03") == "value-01 ***[secret:C_TOKEN] ***[secret:D_TOKEN]"
    assert masker.unmask("***[secret:A_TOKEN]") == "value-01"


def test_two_secrets_of_one_name_are_each_restored():
    masker = masker_of(URLS="db://a:value-01@one db://b:value-02@two")
    assert masker.unmask(masker.mask("value-01 value-02")) == "value-01 value-02"


def test_masks_are_rewritten_by_label_and_spelling():
    masker = masker_of(API_KEY="a value/01")
    masked = masker.mask_bytes(b"a%20value%2F01 ***[secret:x]")
    rewritten = masker.rewrite_masks(masked, lambda label, spelling: b"<%s %s>" % (label.encode(), spelling))
    assert rewritten == b"<API_KEY a%20value%2F01> ***[secret:x]"
    with pytest.raises(MissingSecret, match="API_KEY"):
        Masker().rewrite_masks(masked, lambda *_: b"")


def test_the_first_releases_masks_can_be_made_and_restored():
    variables = {"PGPASSWORD": "postgres", "JIRA_KEY": "PROJ-1234", "MYSQL_PWD": "value-01", "DB": "db://u:password@h"}
    masker = masker_of(**variables)
    old = ["***[secret:PGPASSWORD]", "PROJ-1234", "value-01", "db://u:***[secret:DB.password]@h"]
    assert list(Format1Masks(masker).mask_inputs(variables).values()) == old
    assert Format1Masks(masker).mask(list(variables.values())) == [old[0], "***[secret:JIRA_KEY]", *old[2:]]
    assert masker.unmask([*old, "***[secret:JIRA_KEY]"]) == [*variables.values(), "PROJ-1234"]
    masker.add_variables({"API_KEY": "value-02"}, [], "a[0].")
    assert Format1Masks(masker).mask("value-02") == "***[secret:a-0-.API_KEY]"


@pytest.mark.parametrize("before", ["", "a:", "ab:", "abc:"])
def test_base64_of_a_secret_is_masked_but_not_restored_by_a_later_attempt(before):
    encoded = b64encode(f"{before}{RANDOM}\n".encode()).decode()
    masker = masker_of(TOKEN=RANDOM)
    start, _, rest = (masked := masker.mask_text(encoded)).partition("***[secret:TOKEN/base64-")
    assert len(start) + len(rest.partition("]")[2]) <= len(encoded) - 19
    assert masker.unmask(masked) == encoded
    with pytest.raises(MissingSecret, match="base64"):
        masker_of(TOKEN=RANDOM[::-1]).unmask(masked)


def test_base64_that_is_wrapped_into_lines_is_masked():
    masked = masker_of(TOKEN=RANDOM * 7).mask_bytes(encodebytes(f"{RANDOM * 7}\n".encode()))
    assert [line[:10] for line in masked.splitlines()] == [b"***[secret"] * 2


def test_thousands_of_secrets_are_masked_wherever_a_stream_is_cut():
    generator, masker = random.Random(1), Masker()
    secrets = [f"tok_{generator.getrandbits(generator.choice([48, 96])):012x}" for _ in range(1000)] + ["ab"]
    masker.add_found((f"n{index}", secret) for index, secret in enumerate(secrets))
    chosen = generator.choices(range(len(secrets)), k=300)
    data, stream = " ".join(secrets[index] for index in chosen).encode(), MaskedStream(masker)
    chunks = [*(stream.feed(data[at : at + 7]) for at in range(0, len(data), 7)), stream.end()]
    assert b"".join(chunks).decode() == " ".join(f"***[secret:n{index}]" for index in chosen)
    assert labels_in(bytes([byte]) for byte in b"".join(chunks)[:100]) >= {f"n{index}" for index in chosen[:4]}


def test_a_clip_does_not_depend_on_the_length_of_masks_and_cuts_no_secret():
    masker = masker_of(A_LONG_NAME_FOR_A_TOKEN="value-01")
    assert masker.clip("value-01 and more text", 12) == "value-01 and..."
    assert masker.clip("it is value-01 and more", 12) == "it is ..."
