"""Ray Data and lm-evaluation-harness."""

import json
import logging
import os
import re
import signal
import tempfile
import uuid
from pathlib import Path

import pytest
import torch

from layerfeed import LayerfeedError, generate_batch
from layerfeed.ray import Predictor
from tests.support.chats import parts, with_tool_call
from tests.support.checkpoints import reference
from tests.support.serving import serving

PATHS = [Path(__file__).parents[1], Path(__file__).parents[1] / "src"]
pytestmark = pytest.mark.filterwarnings("ignore")


def messages(number):
    return [{"role": "user", "content": parts(f"question {number} " * (1 + number % 3))}]


@pytest.fixture
def ray(s3, monkeypatch, tmp_path):
    # Without this file Ray asks the clouds' metadata addresses, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setenv("RAY_DATA_DISABLE_PROGRESS_BARS", "1")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, PATHS)))
    import ray

    with tempfile.TemporaryDirectory() as folder:  # Socket paths must be short.
        ray.init(
            address="local",
            num_cpus=4,
            num_gpus=0,
            object_store_memory=100 << 20,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        yield ray
        ray.shutdown()


def test_ray_loses_no_row_when_an_actor_is_killed(ray, s3, stream, tiny, tmp_path):
    class Preempted(Predictor):
        def __init__(self, *args, **options):
            log = logging.FileHandler(tmp_path / f"actor-{uuid.uuid4()}")
            logging.getLogger("layerfeed").addHandler(log)
            super().__init__(*args, **options)
            self.passes = 0
            self._model.model.layers[1].register_forward_hook(self.die_once)

        def die_once(self, *_):
            self.passes += 1
            if self.passes == 7 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    options = {
        "source": s3.upload(tiny),
        "host_memory": "min",
        "device": "cpu",
        "max_new_tokens": 4,
    }
    rows = [{"id": number, "messages": messages(number)} for number in range(64)]
    results = (
        ray.data.from_items(rows, override_num_blocks=8)
        .map_batches(
            Preempted,
            fn_constructor_kwargs=options,
            batch_size=8,
            compute=ray.data.ActorPoolStrategy(size=2),
        )
        .take_all()
    )
    expected = generate_batch(stream(tiny), map(messages, range(64)), max_new_tokens=4)
    found = sorted((row["id"], row["generated_text"]) for row in results)
    assert found == [(number, completion.text) for number, completion in enumerate(expected)]
    assert (tmp_path / "killed").exists()
    logs = [path.read_text() for path in tmp_path.glob("actor-*")]
    assert len(logs) >= 3
    assert any("one of the machine's 4 cores. To use more, pass num_cpus" in log for log in logs)


@pytest.mark.parametrize("kind", ["dict", "pandas", "arrow"])
def test_the_predictor_takes_each_kind_of_batch(stream, tiny, kind):
    import pyarrow

    settings = [{"max_tokens": 2}, {"temperature": 3.0, "seed": 1, "stop": ["#"]}, None]
    table = pyarrow.table({"prompt": ["One", "Two", ""], "sampling_params": settings})
    batch = {"dict": table.to_pydict(), "pandas": table.to_pandas(), "arrow": table}[kind]
    options = {"max_new_tokens": 5, "device": "cpu"}
    predictors = [Predictor(tiny, should_continue_on_error=go, **options) for go in (True, False)]
    found, model = predictors[0](batch), stream(tiny)
    (first,) = generate_batch(model, ["One"], max_new_tokens=2)
    (second,) = generate_batch(model, ["Two"], max_new_tokens=5, **settings[1])
    assert list(found["generated_text"]) == [first.text, second.text, ""]
    assert list(found["__inference_error__"]) == ["", "", "It is empty. Give some text."]
    with pytest.raises(LayerfeedError, match="should_continue_on_error"):
        predictors[1](batch)
    for predictor in predictors:
        predictor._model.feed.close()


@pytest.mark.parametrize("kind", ["numpy", "pandas", "pandas on arrow"])
def test_nested_lists_may_be_arrays_and_missing_cells_nan(stream, tiny, kind):
    import pandas as pd
    import pyarrow

    chats = [with_tool_call('{"city": "Oslo"}'), None]
    if kind == "numpy":
        chats[0] = [message | {"content": parts(message["content"])} for message in chats[0]]
        table = pyarrow.table({"messages": chats, "prompt": [None, "Two"]})
        batch = {name: table[name].to_numpy() for name in table.column_names}
    elif kind == "pandas on arrow":  # As Ray makes its frames. An empty cell is `pd.NA`.
        columns = {"messages": [chats[0], None], "prompt": [None, "Two"]}
        table = pyarrow.table(columns | {"sampling_params": [{"max_tokens": 3}, None]})
        batch = table.to_pandas(types_mapper=pd.ArrowDtype)
    else:
        batch = pd.DataFrame([{"messages": chats[0], "sampling_params": {}}, {"prompt": "Two"}])
    predictor = Predictor(tiny, max_new_tokens=3, device="cpu")
    with predictor._model.feed:
        texts = predictor(batch)["generated_text"]
    expected = generate_batch(stream(tiny), [chats[0], "Two"], max_new_tokens=3)
    assert list(texts) == [completion.text for completion in expected]


def test_the_documented_lm_eval_line_runs_on_a_bucket(stream, tiny, s3):
    from lm_eval.models.huggingface import HFLM

    page = (PATHS[0] / "docs" / "batch.md").read_text("utf-8")
    model = stream(s3.upload(tiny))
    harness = eval(re.search(r"HFLM\(.*\)", page)[0], {"HFLM": HFLM, "model": model})
    assert harness.tok_encode("Hello") == model.tokenizer.encode("Hello")


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Gives the responses of an lm_eval model to a task that chooses and one that writes."""
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    rows = [{"q": f"What is {n} + {n}?", "a": [str(2 * n), "no"], "gold": 0} for n in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "doc_to_text": "q",
    }
    choose = {"output_type": "multiple_choice", "doc_to_choice": "a", "doc_to_target": "gold"}
    write = {"output_type": "generate_until", "doc_to_target": "{{a[0]}}"}
    write |= {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 4}}
    for name, task, metric in (("choose", choose, "acc"), ("write", write, "exact_match")):
        metrics = [{"metric": metric, "aggregation": "mean", "higher_is_better": True}]
        fields = common | task | {"task": name, "metric_list": metrics}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(fields))

    def responses(model, tasks=("choose", "write"), **options):
        result = lm_eval.simple_evaluate(
            model,
            tasks=list(tasks),
            task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
            bootstrap_iters=0,
            **options,
        )
        return {name: [row["resps"] for row in rows] for name, rows in result["samples"].items()}

    return responses


def test_lm_eval_gives_the_scores_of_a_loaded_model(stream, tiny, evaluate):
    from lm_eval.models.huggingface import HFLM

    model = stream(tiny, exact=True)
    expected = evaluate(HFLM(reference(tiny), tokenizer=model.tokenizer, batch_size=4))
    assert [len(rows) for rows in expected.values()] == [6, 6]
    assert evaluate(HFLM(model, tokenizer=model.tokenizer, batch_size=4)) == expected
    assert evaluate(HFLM(model, batch_size=4)) == expected


def test_lm_eval_gets_the_same_scores_from_the_server(stream, tiny, evaluate):
    from lm_eval.models.huggingface import HFLM

    model = stream(tiny)
    loaded = HFLM(reference(tiny), tokenizer=model.tokenizer, batch_size=4)
    page = (PATHS[0] / "docs" / "serving.md").read_text("utf-8")
    as_chats = {"tasks": ["write"], "apply_chat_template": True}
    with serving(model) as served:
        arguments = re.search(r"--model_args (\S+)", page)[1].replace("NAME", str(tiny))
        arguments = arguments.replace("http://127.0.0.1:8000", served.url)
        found = evaluate("local-completions", model_args=arguments)
        served.wait_for("requests_total", 2, route="/v1/completions")  # One for each task.
        arguments = f"base_url={served.url}/v1/chat/completions,num_concurrent=6"
        chats = evaluate("local-chat-completions", model_args=arguments, **as_chats)

    expected = evaluate(loaded)
    assert found["write"] == expected["write"]
    scores = [torch.tensor(each["choose"]) for each in (found, expected)]
    assert scores[0].shape == (6, 2, 1, 2)  # With whether the choice is the greedy one.
    torch.testing.assert_close(*scores)
    assert chats == evaluate(loaded, **as_chats)
