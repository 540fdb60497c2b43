"""Which tokenizer and which chat template a model gets."""

import json
import shutil

import pytest
import transformers
from transformers import AutoProcessor, AutoTokenizer

from layerfeed import score
from tests.models.loading.test_adapter import write_adapter
from tests.support.chats import user
from tests.support.checkpoints import edit_json, write_tokenizer

OWN = "Q: {{ messages[0].content }}"
pytestmark = pytest.mark.filterwarnings("ignore")


def prompt_of(model):
    return model.tokenizer.decode(score(model, [[user("Hi")]])[0].token_ids)


def write_template(folder, name):
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    path = folder / name
    if name.endswith(".jinja"):
        path.write_text(OWN)
    else:
        fields = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(fields | {"chat_template": OWN}))


@pytest.fixture(scope="module")
def lora(tiny, ram):
    return write_adapter(tiny, ram / "lora-without-tokenizer")


@pytest.fixture
def adapter(lora, ram_path):
    return shutil.copytree(lora, ram_path / "adapter")


@pytest.fixture(params=["as the source", "as an option"])
def open_adapted(request, stream, tiny, adapter):
    if request.param == "as the source":
        return lambda: stream(adapter)
    return lambda: stream(tiny, adapter=adapter)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_only_a_processor_would_find(stream, copy, name):
    write_template(copy, name)
    assert prompt_of(stream(copy)) == "Q: Hi"


def test_an_adapters_own_tokenizer_and_template(open_adapted, adapter):
    write_tokenizer(adapter)
    write_template(adapter, "tokenizer_config.json")
    edit_json(adapter / "tokenizer_config.json", eos_token="<pad>")
    model = open_adapted()
    assert (prompt_of(model), model.tokenizer.eos_token) == ("Q: Hi", "<pad>")


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"]
)
def test_an_adapter_with_a_template_alone(open_adapted, adapter, name):
    write_template(adapter, name)
    assert prompt_of(open_adapted()) == "Q: Hi"


def test_an_adapters_tokenizer_without_a_template_gets_that_of_the_base(open_adapted, adapter):
    write_tokenizer(adapter)
    (adapter / "chat_template.jinja").unlink()
    assert prompt_of(open_adapted()) == "[user]Hi[bot]"


def write_processor(folder):
    fields = {"processor_class": "TrOCRProcessor", "image_processor_type": "ViTImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(fields))


def test_the_processor_stays_that_of_the_base(stream, copy, adapter):
    write_processor(copy)
    write_tokenizer(adapter)
    edit_json(adapter / "tokenizer_config.json", eos_token="<pad>")
    processor = stream(copy, adapter=adapter).processor
    assert isinstance(processor, transformers.TrOCRProcessor)
    assert processor.tokenizer.eos_token == "<pad>"


def test_a_tokenizer_that_transformers_corrects_by_its_name(stream, copy, tmp_path, monkeypatch):
    """transformers goes by the name alone, so a folder can stand for the repository."""
    name = "deepseek-ai/deepseek-coder-tiny"
    write_processor(copy)
    edit_json(copy / "tokenizer_config.json", tokenizer_class="BertTokenizer", unk_token="<pad>")
    shutil.copytree(copy, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    right = AutoTokenizer.from_pretrained(name).encode("Hi there")
    assert right != AutoTokenizer.from_pretrained(copy).encode("Hi there")
    assert right == AutoProcessor.from_pretrained(name).tokenizer.encode("Hi there")
    model = stream(name)
    assert model.tokenizer.encode("Hi there") == right
    assert model.processor.tokenizer.encode("Hi there") == right
