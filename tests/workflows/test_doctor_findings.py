"""How the doctor prices and ranks, and the command as a whole."""

import json
import shlex
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest
import synthetic
from support.links import SimulatedLink
from typer.testing import CliRunner

from noria import NoriaError
from noria.base.units import GIB, MIB
from noria.cli.main import build_app
from noria.formats.tensor_types import TYPES
from noria.kernels.devices import Cpu, Gpu
from noria.planning.plan import Budget
from noria.planning.rates import TYPICAL_CARD, Rates
from noria.workflows.doctor import examination, gpu, report
from noria.workflows.doctor.facts import Card, Disk, Facts, Host, Pcie, Place, Subject
from noria.workflows.doctor.findings import diagnose
from noria.workflows.doctor.pricing import Machine, imagined_70b, tokens_per_s

MODEL = imagined_70b()
SUBJECT = Subject("70B", 42_500_000_000, ("/old disk/it's $(big).gguf",))
CARD = Card("RTX", vram=24 * GIB, link_under_load=Pcie(4, 16), best_link=Pcie(4, 16))
HOST = Host(ram=64 * GIB, ram_available=62 * GIB, swap=GIB, swappiness=60, torch_cuda="13.0")
NVME = Disk("nvme0n1", "nvme", scheduler="bfq", read_ahead=0, link=Pcie(4, 4), best_link=Pcie(4, 4))
price = cache(partial(tokens_per_s, MODEL))


def pc(ram=58, **rates):
    return Machine(Gpu(8), Budget(23 * GIB, ram * GIB), replace(TYPICAL_CARD.rates, **rates))


def found(machine, card=(), host=(), place=()):
    """Each finding, in order, with the factor that it gains."""
    where = replace(Place("/m", "ext4", (NVME,)), **dict(place))
    facts = Facts(replace(HOST, **dict(host)), where, replace(CARD, **dict(card)))
    speed, findings = diagnose(facts, SUBJECT, machine, price)
    return {
        f.topic: SimpleNamespace(gain=f.tokens_per_s and f.tokens_per_s / (speed or 1), **vars(f))
        for f in findings
    }


def test_the_imagined_model_has_the_real_ones_size():
    table = synthetic.tensor_table(synthetic.SHAPES["llama-70b"], "Q4_K_M")
    size = sum(TYPES[kind.name].bytes_for(s[0] * (*s, 1)[1]) for _, s, kind in table)
    assert sum(info.size for info in MODEL.tensors.values()) == size


def test_a_healthy_pc_is_told_what_gains_nothing():
    findings = found(pc(), {"iommu": "translating", "bar": 256 * MIB, "gds": "no driver"})
    topics = ("iommu", "bar", "gds", "swappiness", "scheduler", "read-ahead")
    assert {topic: f.gain for topic, f in findings.items()} == dict.fromkeys(topics, 1)


def test_findings_are_ranked_by_their_gain():
    card = {"link_under_load": Pcie(3, 4), "slot": Pcie(3, 4), "vram_in_use": 2 * GIB}
    findings = found(pc(link=3.1e9), card, {"huge_pages": "never"})
    assert list(findings)[:4] == ["pcie", "vram", "huge pages", "swappiness"]
    assert findings["pcie"].gain == pytest.approx(8, rel=0.01)
    assert "slot gives no more" in findings["pcie"].remedy
    assert findings["vram"].gain == pytest.approx(20 / 18, rel=0.03)
    assert findings["huge pages"].gain is None


def test_a_slow_disk_costs_only_if_the_model_streams_from_it():
    place = {"disks": (Disk("sda", "ssd", bus="sata"),), "nvme_folder": "/fast disk"}
    assert found(pc(disk=0.5e9), place=place)["disk"].gain == 1
    findings = found(pc(ram=12, disk=0.5e9), place=place)
    assert list(findings)[:2] == ["capacity", "disk"]
    assert findings["disk"].gain == pytest.approx(7)
    assert shlex.split(findings["disk"].command) == ["cp", "-rL", *SUBJECT.paths, "/fast disk"]


@pytest.mark.parametrize(
    ("topic", "machine", "facts", "gain", "command"),
    [
        ("iommu", pc(link=12.6e9), {"card": {"iommu": "translating"}}, 2, "update-grub"),
        ("link", pc(link=12.6e9), {}, 2, "dmon"),
        ("pinning", pc(), {"card": {"is_pinning_refused": True}}, 1.4, "memlock"),
        ("throttle", pc(12, disk=0.35e9), {"place": {"read_limit": 350e6}}, 10, "IORead"),
        ("disk", pc(12, disk=0.35e9), {"place": {"file_system": "9p"}}, 10, "~/"),
        ("encryption", pc(12, disk=1e9), {"place": {"encrypted_by": "a b"}}, 3.5, "'a b'"),
        (
            "disk link",
            pc(8, disk=1.5e9),
            {"place": {"disks": (replace(NVME, link=Pcie(3, 2)),)}},
            4,
            "",
        ),
    ],
)
def test_each_fault_is_priced(topic, machine, facts, gain, command):
    finding = found(machine, **facts)[topic]
    assert finding.gain == pytest.approx(gain, rel=0.01)
    assert command in (finding.command or "")


def test_a_control_group_is_blamed_rather_than_the_ram():
    host = {"cgroup_ram": 9 * GIB, "cgroup_ram_left": 9 * GIB, "is_container": True}
    findings = found(pc(ram=8), host=host)
    assert findings["cgroup"].tokens_per_s == pytest.approx(price(pc()))
    assert findings["cgroup"].command.startswith("docker update --memory 64g")
    assert "capacity" not in findings


@pytest.mark.parametrize(
    ("topic", "host"), [("compiler", {"compiler": "missing"}), ("torch", {"torch_cuda": "none"})]
)
def test_an_idle_gpu_is_priced_even_where_nothing_runs(topic, host):
    machine = Machine(Cpu(4), Budget(None, GIB), Rates(3.5e9, 20e9, 20e9, 2e11))
    assert price(machine) == 0
    assert found(machine, host=host)[topic].tokens_per_s > 0.1


@pytest.fixture
def quick(monkeypatch):
    def rates(device, disk):
        return Rates(disk, 20e9, 900e9, 7e13, 3.1e9 if isinstance(device, Gpu) else None)

    monkeypatch.setattr(examination, "device_rates", rates)
    monkeypatch.setattr(examination, "DISK_SECONDS", 0.01)
    monkeypatch.setattr(examination, "local_models", list)


def test_the_command_with_a_model(quick, quantised, monkeypatch):
    monkeypatch.setattr(examination, "LEAST_SAMPLE", 0)
    ran = CliRunner().invoke(build_app(), ["doctor", str(quantised), "--device", "cpu", "--json"])
    result = json.loads(ran.stdout)
    assert result["facts"]["place"]["path"] == str(quantised.resolve())
    assert result["rates"]["disk"] > 0 and result["tokens_per_s"] > 0


def test_the_command_refuses_bad_input(quick, tmp_path):
    for arguments in (["--device", "gpu"], [str(tmp_path / "absent.gguf")]):
        ran = CliRunner().invoke(build_app(), ["doctor", *arguments])
        assert isinstance(ran.exception, NoriaError)


def test_a_gpu_from_trial_to_report(quick, tmp_path, monkeypatch):
    library = SimpleNamespace(
        cards=lambda: {"GPU-1": Card("other"), "GPU-2": replace(CARD, name="GeForce")},
        link_now={"GPU-2": Pcie(3, 4)}.get,
        close=lambda: None,
    )
    seen = SimpleNamespace(uuid=2, name="", total_memory=0)
    monkeypatch.setattr(examination, "Nvml", lambda: library)
    monkeypatch.setattr(examination, "choose_device", lambda n, _: Cpu(1) if n == "cpu" else Gpu(1))
    monkeypatch.setattr(examination, "default_budget", lambda device: pc().budget)
    monkeypatch.setattr(gpu.torch.cuda, "get_device_properties", lambda index: seen)
    monkeypatch.setattr(Gpu, "current", lambda self: nullcontext())
    monkeypatch.setattr(gpu, "CudaLink", lambda device: SimulatedLink())
    for name, value in {"PIECE_BYTES": 4096, "MOST_PINNED": 8192, "LOAD_SECONDS": 0}.items():
        monkeypatch.setattr(gpu, name, value)
    seen_whole = examination.examine(None, "auto", root=tmp_path)
    text = report.as_text(seen_whole)
    assert "PCIe 3 x4; the card can do PCIe 4 x16, the slot unknown" in text
    assert "(8.00x). Under load" in text and "no: NVIDIA does not offer it" in text
    assert json.loads(json.dumps(report.as_json(seen_whole)))["rates"]["disk"] is None

    def fail(device):
        raise RuntimeError("CUDA error: unknown\nmore")

    monkeypatch.setattr(gpu, "CudaLink", fail)
    failed = examination.examine(None, "auto", root=tmp_path)
    assert failed.facts.gpu_obstacle == "cuda:0 failed a trial: CUDA error: unknown"
    assert failed.machine.device.name == "cpu"
