import pytest

from lockstep_engine import host
from lockstep_engine.backends import BUILT_INS, check_pool_name
from lockstep_schemas.refusals import Conflict, Invalid


@pytest.mark.parametrize(
    ("backend", "variable"),
    [("cuda", "CUDA_VISIBLE_DEVICES"), ("rocm", "ROCR_VISIBLE_DEVICES"), ("tpu", "TPU_VISIBLE_CHIPS")],
)
def test_a_runner_sees_one_platform_and_only_its_own_devices(backend, variable):
    environment = BUILT_INS[backend].environment((2, 3), {})
    assert (environment["JAX_PLATFORMS"], environment[variable]) == (backend, "2,3")


def test_devices_count_within_those_that_a_scheduler_granted():
    granted = {"CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"}
    assert BUILT_INS["cuda"].environment((1,), granted)["CUDA_VISIBLE_DEVICES"] == "GPU-bb"
    with pytest.raises(Conflict, match="no device 2"):
        BUILT_INS["cuda"].environment((2,), granted)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("cpu", "cuda"),
        ("cpu", "cuda-a100"),
        ("cpu", "cuda13"),
        ("cpu", "cpu-sse4"),
        ("cuda", "gpu"),
        ("cpu-sse4", "cpu"),
    ],
)
def test_a_worker_cannot_take_another_backends_name(backend, name):
    with pytest.raises(Invalid, match="means another backend"):
        check_pool_name(BUILT_INS[backend], name)


@pytest.mark.parametrize(("device", "found"), [("0x0063", True), ("0x0042", False)])
def test_googles_network_card_is_no_tpu(tmp_path, device, found):
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot/vendor").write_text("0x1ae0\n")
    (tmp_path / "slot/device").write_text(f"{device}\n")
    assert host.has_tpu(tmp_path) == found
