import json
import shutil

import pytest

import quantkit
from quantkit import QuantkitError, machine
from quantkit.backends import cpu
from quantkit.workflows import plan, room
from tests.tiny import make_model, tensors_of


@pytest.fixture(autouse=True)
def quick_trials(monkeypatch):
    monkeypatch.setattr("quantkit.kernels.bandwidth.MOST_BYTES", 2**22)
    monkeypatch.setattr("quantkit.pipeline.rates.WIDTH", 512)


@pytest.mark.parametrize(
    "options",
    [{}, {"recipe": "int8"}, {"symmetric": False, "skip": ["down_proj"]}, {"recipe": "fp8"}, {"target_bits": 6}],
    ids=str,
)
def test_the_size_is_that_of_the_tensors_written(tiny, tmp_path, options):
    quantkit.quantize(tiny, tmp_path, samples=2, **options)
    written = sum(tensor.nbytes for tensor in tensors_of(tmp_path).values())
    assert quantkit.plan(tiny, **options).checkpoint_bytes == pytest.approx(written, rel=0.03)


def test_a_quantized_checkpoint_is_planned_as_it_is(int4):
    planned = quantkit.plan(int4)
    assert planned.checkpoint_bytes == sum(tensor.nbytes for tensor in tensors_of(int4).values())
    assert (planned.quantize_seconds, planned.scheme) == (0, None)


@pytest.mark.parametrize(("family", "changes"), [("gpt2", {}), ("qwen2", {"tie_word_embeddings": True})])
def test_a_config_alone_gives_the_same_plan(tmp_path, family, changes):
    model = make_model(tmp_path / "model", family, **changes)
    (tmp_path / "bare").mkdir()
    shutil.copy(model / "config.json", tmp_path / "bare")
    whole, bare = quantkit.plan(model), quantkit.plan(tmp_path / "bare")
    assert (bare.checkpoint_bytes, bare.kv_bytes) == (whole.checkpoint_bytes, whole.kv_bytes)


def test_the_published_sizes_give_the_known_figures(cli):
    large = json.loads(cli("plan", "llama-3.3-70b", "--recipe", "llama-3.3-70b", "--json").out)
    assert large["checkpoint_bytes"] == pytest.approx(39.8e9, rel=0.002)
    assert large["kv_bytes"] == 8192 * 320 * 1024
    assert (large["gpus"]["H100"], large["gpus"]["RTX-4090"]) == (1, 4)
    long = quantkit.plan("llama-3.1-8b", context=512 * 1024, kv_bits=8, gpu="h100")
    assert (long.kv_bytes, long.gpus) == (32 * 2**30, {"H100": 1})
    assert "allows only 131,072" in long.remarks[-1]
    assert "Choose from" in cli("plan", "llama-3.1-8b", "--gpu", "voodoo").err


def test_a_quicker_recipe_is_offered_for_a_long_run(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(plan, "LONG_SECONDS", 1)
    assert "--recipe int4-fast takes" in cli("quantize", "llama-3.1-8b", "-o", tmp_path / "out", "--dry-run").out
    assert not (tmp_path / "out").exists()


def test_what_does_not_fit_in_memory_is_refused_before_it_starts(tiny, int4, tmp_path, monkeypatch):
    for module in (room, cpu):
        monkeypatch.setattr(module, "available_memory", lambda: 1000)
    with pytest.raises(QuantkitError, match=r"Quantizing needs .* are free"):
        quantkit.quantize(tiny, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(QuantkitError, match=r"takes .* of memory"):
        quantkit.load(int4)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": "5000",
                "job/memory.stat": "anon 900\nfile 3000\nshmem 100",
                "job/step/memory.max": "max",
                "job/cpu.max": "150000 100000",
                "job/step/cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/outside/the/container\n2:cpu,cpuacct:/",
            {
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.stat": "rss 1\ntotal_rss 1000\ntotal_cache 3000",
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limits_of_enclosing_cgroups_count(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n", encoding="ascii")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    assert (machine.available_memory(), machine.physical_cores()) == (4000, 1)
