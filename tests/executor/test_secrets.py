"""What counts as a secret."""

import pytest

from lockstep.executor.secrets import HIDDEN, safe_message, without_secrets


@pytest.mark.parametrize(
    "form",
    [
        "https://{}@host:5000/path",
        "failed: url 'postgresql+psycopg://{}@10.0.0.1/db', mail me@example.org",
        "https://host/file?X-Amz-Signature={}&page=2",
        "https://host/?page=2&access_token={}",
    ],
)
@pytest.mark.parametrize("secret", ["ghp_abc", "ann:hunter2", "ann:a/b@c%40", ":hunter2"])
def test_an_address_loses_its_secret_and_nothing_else(form, secret):
    hidden = without_secrets({"args": [form.format(secret)]})
    assert hidden == {"args": [form.format(HIDDEN)]} == without_secrets(hidden)


def test_keys_that_name_a_credential():
    keys = ["password", "token", "api_key", "apiKey", "X-API-Key", "secret", "HF_TOKEN", "client_secret"]
    given = {"args": dict.fromkeys([*keys, "aws_secret_access_key", "Authorization"], "s3")}
    assert without_secrets(given) == {"args": dict.fromkeys(given["args"], HIDDEN)}
    assert given["args"]["token"] == "s3"
    more = {"password": 1234, "auth": ["ann", "s3"]}
    assert without_secrets(more) == {"password": HIDDEN, "auth": [HIDDEN, HIDDEN]}


def test_what_is_no_secret_stays():
    plain = dict.fromkeys(["tokenizer", "speech_token", "pad_token", "key", "state_key", "author"], "a")
    plain |= {"max_tokens": 5, "token": True, "api_key": None, "speakers": {"secret": [0.5, 1.0]}}
    plain |= {"vocabulary": {"model": {"password": 7, "token": "x"}, "symbols": ["?key=a"]}}
    plain["urls"] = ("http://host:5000/@ann", "hf://datasets/a/b@main", "s3://b/k?page=2", "me@example.org")
    assert without_secrets(plain) == plain


def test_a_message_that_quotes_the_bare_secret():
    settings = {"uri": "http://ann:p%40ss@host", "settings": {"api_key": "k3y"}}
    assert safe_message("'k3y' or p@ss is bad", settings) == f"'{HIDDEN}' or {HIDDEN} is bad"
    for form in (
        "{{name: wandb, args: {{api_key: {}}}",
        "{{'a': 1, 'password': '{}'}}",
        "x.args.hf_token={} is bad",
    ):
        assert safe_message(form.format("k3y")) == form.format(HIDDEN)
