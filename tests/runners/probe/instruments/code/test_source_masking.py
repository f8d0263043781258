import pytest

from tracker.runners.probe.instruments.code import files
from tracker.runners.probe.instruments.code.source_masking import mask_source

HEX = "3f9a1c07be52d8e4" + "6a0b7c19f2d35e8841ac90d7"
BODY = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC" + "BKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"
BEGIN, END = (f"-----{word} RSA PRIVATE KEY-----" for word in ("BEGIN", "END"))

# What stands between « and » must become ***, and all else must stay.
PYTHON = [
    'API_KEY = "«hunter»"',
    "self.hub_token='«abc def»'",
    'api_key: str = "«hunter»"  # mine',
    'password: Optional[str] = field(default="«hunter»", metadata={"help": "Yours."})',
    'password = ("«first»"\n    "«second»")',
    'password = """\n«first»\n  «second line»\n"""',
    "db_password = «123456»",
    'os.environ["WANDB_API_KEY"] = "«hunter»"',
    'os.environ.setdefault("HF_TOKEN", "«hunter»")',
    'secret = os.getenv("MINE", "«hunter»")',
    'api_key = os.environ.get("MINE") or "«hunter»"',
    'api_key = args.api_key if args.api_key else "«hunter»"',
    'connect(user="me", password="«it\\"s»", port=5432)',
    'settings = {"api_key": "«hunter»", "lr": 0.1}',
    'API_KEYS = {"openai": "«one»", "cohere": "«two»"}',
    'api_keys = [\n    "«one»",  # old\n    "«two»",\n]',
    'parser.add_argument(\n    "--hf-token",\n    default="«hunter»",\n    help="Yours",\n)',
    'run(["upload", "--password", "«hunter»", "model.pt"])',
    'if password == "«hunter»": pass',
    'get(url, auth=("«me»", "«hunter»"))',
    'server.login("me@example.com", "«hunter»")',
    'user, password = "me", "«hunter»"',
    'API_KEY = SecretStr("«hunter»")',
    f'wandb.login(key="«{HEX}»")',
    f'wandb.login("«{HEX}»")',
    f'KEY = "«{HEX}»"  # as «{HEX}» was',
    'token = "«s3cr3t-pw»"',
    '# api_key = "«hunter»"',
    "# password: «hunter»",
    'os.system("HF_TOKEN=«hunter» python eval.py --api-key «other» --lr 1")',
    'dsn_of = "host=db password=«hunter» user=me"',
    'body = "{\\"api_key\\": \\"«hunter»\\"}"',
    'text = """\nlr: 0.1\npassword: «hunter»\n"""',
    'login("«hf_' + "aB3" * 11 + '»")',
    'url = "postgres://«me:hunter»@db/runs"',
    f'pem = """{BEGIN}\n«{BODY}»\n«{BODY}»\n«Ab==»\n{END}"""\nlr = 0.1',
    f'pem = (\n  "{BEGIN}\\n"\n  "«{BODY}»\\n"\n  "«Ab==»\\n"\n  "{END}"\n)',
    f"# {BEGIN}\n# «{BODY}»\nlr = 0.1",
    'given = os.environ.get("DB_PASSWORD") or "«hunter»"',
    'post("https://open.feishu.cn/open-apis/bot/v2/hook/«abcd-efgh»")',
    'post("https://qyapi.weixin.qq.com/cgi-bin/webhook/send?key=«abcd-efgh»")',
    'post("https://ntfy.sh/«my-own-topic»"), get("https://hc-ping.com/«abcd-efgh»")',
    # None of these has a secret.
    'tokenizer = AutoTokenizer.from_pretrained("gpt2", token=args.hf_token)',
    "tokenizer.pad_token = tokenizer.eos_token\nconfig.pad_token_id = 50256",
    'pad_token = "<|endoftext|>"; mask_token = "[MASK]"; token = "the"; bos_token="<s>"',
    'new_token = "<|reserved_special_token_12|>"',
    "key = self.k_proj(x)\ntoken = next_token\nkey, value = cache[layer]",
    'key = "model.layers.0.self_attn.q_proj.weight"',
    'if hf_key == "model.layers.0.weight": hf_key = "lm_head.weight"',
    'rows.sort(key=lambda row: row["loss"]); metric_key = "eval/accuracy_top5"',
    "key = jax.random.PRNGKey(1234); num_key_value_heads = 8; max_new_tokens = 1024",
    'api_key = os.environ["OPENAI_API_KEY"]\npassword = getpass("Password: ")',
    'hf_token = os.getenv("HF_TOKEN", "")\napi_key = config["api_key"]',
    'if not api_key:\n    raise ValueError("Set it.")',
    "def load(api_key: str, password: str | None = None, token: str = None): ...",
    'names = ["HF_TOKEN", "WANDB_API_KEY"]',
    'headers = {"Authorization": f"Bearer {api_key}"}',
    'url = f"https://{user}:{password}@host/x"; print(f"password={password}")',
    '"""\napi_key: the key to use\npassword (str): Yours.\n>>> Client(api_key=api_key)\n"""',
    f'revision = "{HEX}"',
    f'if line.startswith("{BEGIN}"):\n    skipped += 1',
    "secret = torch.randn(8)\nfirst_pass = True\nuse_auth_token=True",
]
YAML = [
    "wandb:\n  api_key: «hunter»  # mine\n  project: x",
    "password: «two words»\r\nlr: 0.1\r\n",
    "password: '«a#b»'",
    "password: «!x9&pw»",
    "token: «hunter»",
    "db: {user: me, password: «hunter», port: 1}",
    "private_key: |\n  «one»\n  «a: b»\nlr: 0.1",
    "api_keys:\n- «one»\n- «two»\nlr: 0.1",
    "secrets:\n  openai: «one»\n  db: «two»\nlr: 0.1",
    "env:\n- name: HF_TOKEN\n  value: «hunter»\n- name: LR\n  value: 0.1",
    "api_key: ${oc.env:OPENAI_API_KEY,«hunter»}",
    "api_key: ${oc.env:OPENAI_API_KEY}\nhub_token: null\npassword: ???",
    "pad_token: <pad>\ntext_key: content\nmax_tokens: 512\ntokenizer: gpt2\nkey: loss",
    "auth:\n  type: basic\n  password: «hunter»",
]
SHELL = [
    "export WANDB_API_KEY=«hunter» && python train.py --hf_token «other» --lr 0.1",
    'PASSWORD="«two words»" python train.py --api-key=«hunter» \\\n  --max-tokens 512',
    "export HF_TOKEN=${HF_TOKEN:-«hunter»}",
    'export HF_TOKEN="${MINE:-«hunter»}"',
    f"wandb login «{HEX}»",
    "curl -u me:«hunter» https://example.com",
    "docker login -u me -p «hunter» example.com",
    "pip install git+https://«me:hunter»@example.com/a.git",
    'export HF_TOKEN=$(cat ~/.token) API_KEY="$MINE"\npython a.py --token "$HF_TOKEN" --key loss',
    "python train.py --use_auth_token --lr 0.1 --eos_token '</s>'",
]
OTHERS = [
    ("a.json", '{"hf_token":"«hunter»","pad_token":"<pad>","db":{"password":«123456»}}'),
    ("a.json", f'{{"pem": "{BEGIN}\\n«{BODY}»\\n«Ab==»\\n{END}\\n", "lr": 0.1}}'),
    ("a.toml", '[hub]\ntoken = "«hunter»"\nkey = "loss"\napi_keys = ["«one»"]'),
    ("a.toml", '[secrets]\nopenai = "«one»"\n\n[model]\nname = "gpt2"'),
    ("a.ini", "[db]\npassword = «two words»\nport = 1"),
    ("Dockerfile", "ENV HF_TOKEN «hunter»\nARG API_KEY=«other»"),
    ("args.txt", "--lr\n0.1\n--hf_token\n«hunter»\n--max_tokens\n512\n"),
    ("a.sh", "python a.py --password \\\n  «hunter» --no-auth\necho done"),
    ("a.xml", "<password>«hunter»</password>"),
    ("a.cu", "auto token = next_token; float secret = noise[0];"),
]
CASES = [
    *(("a.py", text) for text in PYTHON),
    *(("a.yaml", text) for text in YAML),
    *(("a.sh", text) for text in SHELL),
    *OTHERS,
]


@pytest.mark.parametrize(("path", "marked"), CASES, ids=range(len(CASES)))
def test_secrets_go_and_all_else_stays(path, marked):
    parts = marked.replace("»", "«").split("«")
    expected = "".join("***" if index % 2 else part for index, part in enumerate(parts))
    assert mask_source(path, "".join(parts)) == expected


@pytest.mark.parametrize(
    ("path", "piece"),
    [("a.py", "token = "), ("a.py", "token, "), ("a.sh", "token=a1"), ("a.yaml", "password:\n ")],
)
def test_a_file_that_would_take_long_to_mask_is_only_listed(path, piece):
    file = files.source_file(path, "config", files.Content(piece.encode() * 25_000))
    assert (file.text, file.note) == (None, files.TOO_SLOW)


def test_a_secret_of_the_environment_goes_under_any_name(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "plain-words-2")
    assert mask_source("a.py", 'x = "plain-words-2"') == 'x = "***"'


@pytest.mark.parametrize(
    ("names", "holds"),
    [
        (".env a/.env.local prod.env .netrc id_rsa tls.key a.pem secrets.yaml my_secrets.py", True),
        ("credentials.json api_keys.py hf_token.txt token .aws/config wandb_key.txt", True),
        ("env.py environment.yaml tokens.py token.py auth.py keys.py tokenizer.json", False),
        ("secret_sharing.py tokens.txt requirements.txt Dockerfile keypoints.txt", False),
    ],
)
def test_files_of_secrets_are_known_by_name(names, holds):
    assert [name for name in names.split() if files.holds_secrets(name) != holds] == []


def test_a_command_names_its_configs_and_not_its_data_or_keys():
    command = [
        *("bash", "-c", "python a.py --config b.yaml --ds=c.json --data_config d.json @e.txt"),
        *("--train_file", "x.json", "y.json", "--key-file", "z.json", "--out=r.json", "f=g.toml"),
        *("--input", "x.csv", "--credentials", "k.yaml"),
    ]
    names = [path.rpartition("/")[2] for path in files.named_files(command)]
    assert names == ["a.py", "b.yaml", "c.json", "d.json", "e.txt", "g.toml"]
