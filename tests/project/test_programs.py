"""The manual's snippets, the examples, the benchmark and `python -m flash_ext` all run."""

import json
import re
import subprocess
import sys

import pytest
from harness import ROOT, WHY_NO_VULKAN, device_limits, run_python, vulkan

from flash_ext import _C

# Pages whose snippets need more than the package itself.
MARKS = {"vulkan.md": pytest.mark.vulkan, "README.md": pytest.mark.vulkan}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES
}


def python(*arguments, check=True):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=check,
    )


@pytest.mark.parametrize(
    "page",
    [pytest.param(name, marks=MARKS.get(name, ())) for name, code in SNIPPETS.items() if code],
)
@pytest.mark.long
def test_snippets(page):
    one_rank = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "RANK": "0",
        "WORLD_SIZE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    run_python("\n".join(SNIPPETS[page]), one_rank)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.long
def test_the_demo_learns_a_file_as_windows_saves_it(device, tmp_path):
    text = tmp_path / "my text.txt"
    text.write_bytes(("Grüße, naïve café!\r\n" * 50).encode("utf-8-sig"))
    out = python(
        "examples/train_characters.py",
        text,
        "--seconds=1",
        "--context=8",
        f"--device={device.type}",
    ).stdout
    first, last = map(float, re.search(r"Loss: (\S+) at first, (\S+) after", out).groups())
    assert "Training on 950 characters" in out
    assert ("mixed precision" in out) == (
        device.type == "vulkan" and bool(device_limits().float16_matrix)
    )
    assert last < first
    assert re.search(r"torch on cpu +[\d,]+ +-?[\d,]+", out)


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "cannot read"), (b"", "has 0 characters"), ("é".encode("utf-16"), "is not UTF-8")],
)
@pytest.mark.long
def test_the_demo_names_what_is_wrong_with_a_file(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    result = python("examples/train_characters.py", tmp_path / "text", check=False)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.download
def test_the_hugging_face_example():
    assert len(python("examples/huggingface_generate.py", "Once upon a").stdout.split()) > 10


@pytest.mark.long
def test_the_serving_example():
    out = python("examples/paged_serving.py").stdout
    assert out.count("the same as without a cache") == 5
    assert "24 of 24 pages are free" in out


@pytest.mark.parametrize(
    "command", [("attention", "1x2x33x8", "--causal", "--mask=padding"), ("layer", "1x5x8")]
)
@pytest.mark.long
def test_the_benchmark_writes_json(command, device, tmp_path):
    python(
        "-m",
        "bench",
        *command,
        f"--device={device.type}",
        "--seconds=0",
        "--json",
        tmp_path / "out.json",
    )
    (row,) = json.loads((tmp_path / "out.json").read_text("utf-8"))["results"]
    assert command[1].replace("x", "×") in row["case"]
    assert {"ours_ms", "ratio", "ours_MiB"} <= set(row)


def test_the_package_describes_itself():
    out = python("-m", "flash_ext").stdout
    assert f"CPU: {_C.selected_isa()}" in out
    assert (WHY_NO_VULKAN or vulkan.get_device_name()) in out
