"""Objects and plans for other machines. Those run under emulation."""

import platform
import subprocess

import numpy as np
import pytest

import caffec
from caffec.backends.cpu.native.host import host_target, supported
from caffec.compiler.pipeline import Compiler
from caffec.ir.target import named_target
from tests.compiler.nets import conv, given, normal
from tests.objects import programs
from tests.objects.programs import CLASSIFIER, DETECTOR, Platform, assert_like_model, feeds_for, link_driver, load, tool
from tests.training.samples import refusal


def arm(cpu="cortex-a72", target="aarch64-linux"):
    runner = tool("qemu-aarch64-static"), "-cpu", cpu
    return Platform("aarch64-linux-gnu-gcc", ("-static", "-lpthread", "-lm"), runner, target)


def wine(folder, target="x86_64-windows"):
    return Platform("x86_64-w64-mingw32-gcc", (), (str(folder / "wine"),), target)


def x86(cpu, target):
    if platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86-64")
    return Platform(runner=(tool("qemu-x86_64-static"), "-cpu", cpu), target=target)


@pytest.fixture(params=["arm", "windows"])
def foreign(request):
    return arm() if request.param == "arm" else wine(request.getfixturevalue("windows_folder"))


@pytest.mark.parametrize("text", [CLASSIFIER, DETECTOR], ids=["classifier", "detector"])
def test_another_platform(foreign, text):
    files = programs.write_net(text)
    link_driver(*files, platform=foreign)
    model = load(files)
    assert_like_model(model, feeds_for(model), foreign, 1e-5, threads=3)


def test_a_trained_detector_finds_a_qr_code_on_another_platform(foreign, corpus, cv2):
    files = [f"{corpus}/WeChatCV__opencv_3rdparty/detect.{suffix}" for suffix in ("prototxt", "caffemodel")]
    link_driver(files[0], "--weights", files[1], platform=foreign)
    model = caffec.load(files[0], weights=files[1])
    image = np.ones(model.inputs["data"], np.float32)
    code = np.kron(cv2.QRCodeEncoder.create().encode("caffec"), np.ones((6, 6))) / 255
    image[0, 0, 40 : 40 + len(code), 100 : 100 + len(code)] = code
    assert model.run({"data": image})["detection_output"][0, 0, 0, 2] > 0.9
    assert_like_model(model, [{"data": image}], foreign, 1e-5)


def test_a_trained_lenet_on_another_platform(foreign, corpus):
    net, weights = (
        corpus / "BVLC__caffe/mnist/lenet.prototxt",
        corpus / "ARM-software__ML-examples/lenet_iter_9000.caffemodel",
    )
    link_driver(net, "--weights", weights, "--shape", "data=1,1,28,28", platform=foreign)
    model, stroke = caffec.load(net, weights=weights), np.zeros((1, 1, 28, 28), np.float32)
    stroke[..., 4:24, 13:16] = 1
    assert model.run({"data": stroke})["prob"].argmax() == 1
    assert_like_model(model, [{"data": stroke}], foreign, 1e-5)


def test_large_stack_frames_on_windows_need_nothing_that_only_mingw_has(windows_folder):
    wide = conv("b", "a", 64).replace("kernel_size: 3", "kernel_size: 5")
    files = programs.write_net(given("data", 1, 3, 40, 40) + conv("a", "data", 64) + wide)
    windows = wine(windows_folder, "x86_64_v4-windows")
    link_driver(*files, platform=windows)
    needed = subprocess.check_output([tool("x86_64-w64-mingw32-nm"), "-u", "net.o"], text=True).split()[1::2]
    # The others are kernel32's.
    assert {name for name in needed if not name[0].isupper()} == {"memcpy", "memset"}
    code = subprocess.check_output([tool("x86_64-w64-mingw32-objdump"), "-dr", "net.o"], text=True)
    assert code.count("probe_stack") > 2
    if "avx512" in supported():
        assert_like_model(model := load(files), feeds_for(model), windows)


@pytest.mark.parametrize(
    ("target", "enough", "lesser"),
    [
        ("x86_64_v1-linux", ["qemu64"], []),
        ("x86_64-linux", ["Haswell"], ["qemu64", "Nehalem", "SandyBridge", "Haswell,-fma", "Haswell,-xsave"]),
        ("x86_64_v4-linux", [], ["Haswell"]),
        ("x86_64_v3-linux+vnni", [], ["Haswell"]),
    ],
)
def test_an_x86_object_runs_on_its_level_and_refuses_a_lesser_cpu(target, enough, lesser):
    files = programs.write_net(CLASSIFIER)
    link_driver(*files, platform=x86("", target))
    model = load(files)
    for cpu in enough:
        assert_like_model(model, feeds_for(model, 1), x86(cpu, target), 1e-5)
    for cpu in lesser:
        assert programs.start([], x86(cpu, target)) == programs.CANNOT_CREATE, cpu


def test_int8_with_arms_dot_product():
    files, samples, target = programs.write_net(CLASSIFIER), normal(4, 3, 80, 80), "aarch64-linux+dotprod"
    plan = caffec.compile(files[0], weights=files[2], precision="int8", calibrate={"data": samples}, target=target)
    plan.save("net.plan")
    link_driver("net.plan", platform=arm(target=target))
    feeds = [{"data": samples[:1]}]
    ((found,),) = (each.values() for each in programs.run(feeds, ["fit"], arm("max")))
    exact = load(files).run(feeds[0])["fit"].ravel()
    assert 1e-4 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.03
    assert programs.start([], arm("cortex-a72")) == programs.CANNOT_CREATE


def test_a_plan_for_another_target_is_compiled_again_only_elsewhere(monkeypatch):
    files, units, compile_unit = programs.write_net(CLASSIFIER), [], Compiler.compile
    here = host_target(dot_product=False)
    names = {"another system": f"{here.processor}-{'windows' if here.is_x86 else 'linux'}"}
    names["another processor"] = "aarch64-linux" if here.is_x86 else "x86_64-linux"
    plans = {kind: caffec.compile(files[0], weights=files[2], phase="TEST", target=x) for kind, x in names.items()}
    feed = {"data": normal(1, 3, 80, 80)}
    expected = load(files).run(feed)["fit"]
    monkeypatch.setattr(Compiler, "compile", lambda *args: units.append(args[1]) or compile_unit(*args))
    for kind, plan in plans.items():
        np.testing.assert_array_equal(caffec.load(plan).run(feed)["fit"], expected)
        assert len(units) == (kind == "another processor")


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("x86_64-linux", "x86_64_v3-linux"),
        ("x86-64-v4-Windows+vnni", "x86_64_v4-windows+vnni"),
        ("x86_64_v2-linux", "x86_64_v1-linux"),
        ("x86_64-pc-windows-msvc", "x86_64_v3-windows"),
        ("arm64-linux", "aarch64-linux"),
        ("aarch64-unknown-linux-gnu+dotprod", "aarch64-linux+dotprod"),
    ],
)
def test_spellings(spelling, name):
    assert named_target(spelling).name == name
    assert named_target(name) == named_target(spelling)


@pytest.mark.parametrize(
    "name", ["armv7-linux", "aarch64-windows", "aarch64-linux+vnni", "x86_64_v1-linux+vnni", "linux"]
)
def test_unknown_targets(name):
    assert refusal(named_target, name).code == "unknown-target"
