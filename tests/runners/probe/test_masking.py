"""Every secret here is made up."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracker.runners.probe import events, masking
from tracker.runners.probe.masking import mask, mask_printed, masked

ISSUED = "hf_" + "MadeUp" * 6
HYPERPARAMETERS = {
    "d_token": 192,
    "n_token": 50257,
    "reg_token": 4,
    "token": 7,
    "total_tokens": 10**12,
    "eos_token": "</s>",
    "instance_token": "sks",
    "think_token": "<|begin_of_thought|>",
    "assistant_token": "assistant",
    "trigger_token": "ohwx_person_style",
    "drop_token": 0.1,
    "key": "loss",
    "sort_key": "eval/accuracy_top5",
    "obs_key": "observation.images.cam1",
    "dataset_key": "CIFAR100Dataset",
    "backbone_key": "ResNet50Backbone",
    "d_key": 64,
    "s3_key": "data/v1/run3/part0/shard12",
    "cache_key": "0a1b2c3d" * 4,
    "pass": 2,
    "token_mixer": "MultiHeadAttention2D",
    "tokenizer": "meta-llama/Llama-3.1-8B",
    "secret_size": 100,
    "n_secret": 4,
    "use_auth": 1,
    "use_auth_token": "True",
    "sas": 0.5,
    "auth_method": "oauth",
    "api_key_env": "OPENAI_API_KEY",
    "hf_token": "$HF_TOKEN",
    "credentials": "/etc/gcp/account.json",
    "password_file": "pw.txt",
    "low_pass": "butter",
    "data": "abfss://container@account.dfs.core.windows.net/a",
    "pass_at_k": 10,
}
NAMES = [
    "key",
    "pass",
    "pwd",
    "wandb-key",
    "hf-token-read",
    "api-key-2",
    "groq-key",
    "azure-key",
    "s3-key",
    "secret-key-base",
    "token",
    "acme-token",
    "acme-key",
    "client-secret",
    "db-password-prod",
    "accessToken",
    "AZURE_OPENAI_KEY",
]


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(masking, "_known", masking._KnownSecrets())


def spellings(name, value):
    """As a config, a command and what a script prints of them."""
    yield from ({name: value}, {"outer": [{name: value}]})
    yield from ([f"--{name}", str(value)], [f"--{name}={value}"], [f"model.{name}={value}"])
    yield from (f"{name}: {value}", f"12:00 INFO {name}: {value}", f"{name} = {value!r}")
    yield from (f"Namespace(lr=1, {name}={value!r})", str({name: value}), f"  {name} .... {value}")
    yield from (f"train.py --{name} {value} --lr 1", str(["train.py", f"--{name}", str(value)]))


def stored(value):
    return mask_printed(value) if isinstance(value, str) else mask(value)


@pytest.mark.parametrize(("name", "value"), HYPERPARAMETERS.items())
def test_a_hyperparameter_is_kept_however_it_is_written(name, value):
    for spelling in spellings(name, value):
        assert stored(spelling) == spelling


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", ["madeUpValue12345", "0a1b2c3d" * 4, "aB3/xY7+" * 5])
def test_a_named_secret_is_masked_however_it_is_written(name, value):
    for spelling in spellings(name, value):
        assert value[-8:] not in str(stored(spelling))


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (["--token", "s", "--lr", "1"], ["--token", "***", "--lr", "1"]),
        (["--hub_token=s s", "db.password=s"], ["--hub_token=***", "db.password=***"]),
        (
            "WANDB_API_KEY=s python a.py --password 's s'",
            "WANDB_API_KEY=*** python a.py --password ***",
        ),
        ("https://me:s@s@example.com/a?token=s&b=1", "https://***@example.com/a?token=***&b=1"),
        ("--config=hf_" + "a" * 30, "--config=***"),
        ("Authorization: Bearer abcdefghij", "Authorization: Bearer ***"),
        (["-H", "Authorization: Basic bWU6cw==1"], ["-H", "Authorization: Basic ***"]),
        ("curl -H 'X-Api-Key: s' --cfg={token: s}", "curl -H 'X-Api-Key: ***' --cfg={token: ***}"),
        ("s3://id:s/s@bucket/a?sv=1&sig=abcdefgh%3D", "s3://***@bucket/a?sv=1&sig=***"),
        (["wandb", "login", "ab" * 20], ["wandb", "login", "***"]),
        (f"wandb login {'ab' * 20} && make", "wandb login *** && make"),
        ("-----BEGIN RSA PRIVATE KEY-----\ns\n-----END", "***-----END"),
        (
            {"db_pass": "s", "api_keys": ["s"], "ACCESSTOKEN": "s"},
            {"db_pass": "***", "api_keys": "***", "ACCESSTOKEN": "***"},
        ),
        ('{"apiKey": "s", "lr": 1}', '{"apiKey": ***, "lr": 1}'),
        (
            {"hub": {"token": "s"}, "secrets": {"a": 1}},
            {"hub": {"token": "***"}, "secrets": {"a": "***"}},
        ),
    ],
)
def test_secrets_are_masked(given, stored):
    assert mask(given) == stored


@pytest.mark.parametrize(
    "harmless",
    [
        ["--tokenizer", "gpt2", "--max-tokens", "9", "--pad_token", "<pad>", "--key", "loss"],
        ["--use-auth-token", "--lr=0.1"],
        {"eos_token": "</s>", "pad_token_id": 0, "token": None, "betas": [0.9, 0.99], 3: "x"},
        "ssh://git@example.com/a.git",
        "http://localhost:8080/model@v2",
        "ValueError: invalid token: 5",
        ["--commit", "ab" * 20, "--forward_pass", "2", "--num_tokens", "9", "--label_keys", "y"],
        "runs/task-0123456789abcdefghijklmn",
    ],
)
def test_what_only_looks_like_a_secret_is_kept(harmless):
    assert mask(harmless) == harmless


@pytest.mark.parametrize(
    ("printed", "kept"),
    [
        (f"using {ISSUED}.", "using ***."),
        ("db: postgres://me:madeUp@db/x", "db: postgres://***@db/x"),
        ("password: correct horse battery", "password: ***"),
        ("api_keys: ['one', 'two']", "api_keys: ***"),
        ("{'Authorization': 'Basic bWU6bWFkZVVw'}", "{'Authorization': ***}"),
        ('os.environ["WANDB_API_KEY"] = "madeup"', 'os.environ["WANDB_API_KEY"] = ***'),
        ("connect(password=madeup)", "connect(password=***)"),
    ],
)
def test_a_printed_secret_is_masked(printed, kept, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # it holds the secret
    assert mask_printed(printed) == kept


@pytest.mark.parametrize(
    "line",
    [
        "step 10 | tokens/s: 123456789012 | pass: 3 | token: the",
        "[{'token': 'Paris', 'score': 0.9}]",
        "Missing key(s) in state_dict: layer1.0.weight",
        "KeyError: 'encoder.layers.11.self_attn'",
        "login(token=args.hf_token, password=password, api_key=os.environ['KEY'])",
        "the Bearer instrument was sold",
    ],
)
def test_ordinary_output_is_kept(line, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # it holds the line
    assert mask_printed(line) == line


def test_a_secret_once_met_is_masked_where_nothing_names_it(monkeypatch):
    config = {"password": "postgres", "engine": "postgres", "db": "x://me:made-up-1@host"}
    told = masked(events.UpdateEvent(config=config | {"assistant_token": "assistant"}))
    assert told.config["engine"] == "postgres"
    monkeypatch.setenv("LOADED_LATER_API_KEY", "made-up-2")
    heard = masked(events.ConsoleEvent(lines=["postgres made-up-1 made-up-2 assistant"]))
    assert heard.lines == ["*** *** *** assistant"]


def test_a_logged_number_is_no_secret():
    summary = {"password": 123456, "secret": 10**12, "token": "the"}
    assert masked(events.UpdateEvent(summary=summary)).summary == summary


@pytest.mark.parametrize(
    "make",
    [
        lambda t: events.RunEvent(name=t, project=t, group=t, notes=t, tags=[t], command=[t]),
        lambda t: events.UpdateEvent(add_tags=[t], remove_tags=[t], config={"a": t}),
        lambda t: events.UpdateEvent(summary={"a": t}, provenance={"a": t}, notes=None),
        lambda t: events.ConsoleEvent(lines=[t]),
        lambda t: events.MediaEvent(key="a", kind="text", text=t, caption=t),
        lambda t: events.ExceptionEvent(error="E", message=t, traceback=t),
        lambda t: events.StallEvent(
            step=1, progress=1, handling=t, stack=[events.Frame(file=t, function=t, code=t)]
        ),
        lambda t: events.InstrumentFailedEvent(instrument="a", reason=t, traceback=t),
        lambda t: events.WarningEvent(message=t),
        lambda t: events.SavedEvent(path=t, step=0),
        lambda t: events.LoadedEvent(path=t, step=0),
    ],
)
def test_every_text_of_an_event_is_masked_in_a_copy_that_gains_no_field(make):
    event = make(ISSUED)
    assert masked(event) == make("***")
    assert event == make(ISSUED)


PIECES = ["token", "password", "--", "=", ": ", " ", "'", '"', "[", "://", "@", "***", "\n", ISSUED]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_no_text_breaks_masking(text):
    event = events.UpdateEvent(config={text: text, "list": [text, text]}, notes=f"{text} {ISSUED}")
    assert ISSUED not in masked(event).notes.rpartition(" ")[2]


@pytest.mark.parametrize("piece", ["key", "key=", "key: '", "--key ", "a://a:", "key=['", "eyJ-"])
def test_a_long_text_takes_no_quadratic_time(piece):
    began = time.process_time()
    mask_printed(piece * (100_000 // len(piece)) + " @")
    assert time.process_time() - began < 2
