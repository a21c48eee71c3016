"""Python in a worktree imports the worktree, though the environment has an editable install of the checkout."""

import sys

import pytest

from tests.support.repository import in_worktree

FINDER = """
import importlib.util, sys
MAPPING = {"shop": %r}
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + "/__init__.py")
sys.meta_path.append(Finder)
"""
EDIT = "echo total = 4 > src/shop/__init__.py"
SHOW = "import shop; print(shop.total)"


def install(repo, venv, kind):
    """Leaves what pip does. Returns the site-packages."""
    repo.write("src/shop/__init__.py", "total = 3\n")
    repo.write(".gitignore", "flow.yaml\n.venv\n__pycache__\nbuild\n")
    repo.commit()
    repo.command(sys.executable, "-m", "venv", "--without-pip", venv).exits(0)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependency.py").touch()
    if kind == "finder":
        (packages / "__editable___shop_finder.py").write_text(FINDER % f"{repo.dir}/src/shop")
    line = {"finder": "import __editable___shop_finder", "path": f"{repo.dir}/src"}.get(kind, kind)
    (packages / "__editable__.shop.pth").write_text(f"{line}\n")
    (venv / "bin/shop").write_text(f"#!{venv}/bin/python\nimport dependency; {SHOW}\n")
    (venv / "bin/shop").chmod(0o755)
    return packages


@pytest.mark.parametrize("kind", ["path", "finder"])
def test_a_copied_venv_with_its_scripts(repo, kind):
    install(repo, repo.dir / ".venv", kind)
    script = f"{EDIT}; unset PYTHONPATH; .venv/bin/shop; . .venv/bin/activate; python -I -c '{SHOW}'"
    ran = repo.run(in_worktree(script, {"copy": ".venv"}), env={"SANDRUN_HOME": str(repo.root / "Application Support")})
    assert ran.exits(0).output.split() == ["4", "4"] and "warning" not in ran.err


def test_a_declared_pythonpath_does_not_lead_back_to_the_checkout(repo):
    install(repo, repo.dir / ".venv", "path")
    script = f"{EDIT}; {repo.dir}/.venv/bin/shop"
    assert repo.run(in_worktree(script, {}, env={"PYTHONPATH": "lib"})).exits(0).output == "4"


@pytest.mark.parametrize(("kind", "place"), [("path", "work/.venv"), ("finder", "user/venv")])
def test_an_active_venv_and_one_that_is_named_by_its_path(repo, kind, place):
    install(repo, venv := repo.root / place, kind)
    repo.env["PATH"] = f"{venv}/bin:{repo.env['PATH']}"
    script = f"{EDIT}; {venv}/bin/shop; PYTHONPATH=. shop; python -I -c '{SHOW}'; $VIRTUAL_ENV/bin/shop"
    assert repo.run(in_worktree(script, True), env={"VIRTUAL_ENV": str(venv)}).exits(0).output.split() == ["4"] * 4
    assert (repo.shell("shop").out, list(repo.home.glob("worktrees/*/*"))) == ("3\n", [])


@pytest.mark.slow
def test_a_mounted_venv_in_a_sandbox(repo, bubblewrap):
    install(repo, venv := repo.root / "user/venv", "path")
    repo.env["PATH"] = f"{venv}/bin:{repo.env['PATH']}"
    workflow = in_worktree(f"{EDIT}; shop", sandbox={"mounts": [str(venv), sys.base_prefix]})
    assert repo.run(workflow).exits(0).output == "4"


def test_the_interpreters_own_sitecustomize_still_runs(repo):
    (install(repo, venv := repo.side / "venv", "path") / "sitecustomize.py").write_text("print('own')")
    expected = repo.command(venv / "bin/python", "-c", "pass").out
    assert repo.run(in_worktree(f"{venv}/bin/python -c pass")).exits(0).output == expected.strip()


@pytest.mark.parametrize("copy", [[], [".venv"]])
def test_an_install_that_cannot_be_redirected_fails_the_node(repo, copy):
    (links := repo.dir / "build/__editable__.shop").mkdir(parents=True)
    install(repo, repo.dir / ".venv", str(links))
    (links / "shop").symlink_to(repo.dir / "src/shop")
    repo.env["PATH"] = f"{repo.dir}/.venv/bin:{repo.env['PATH']}"
    assert "cannot be redirected" in repo.run(in_worktree("shop", {"copy": copy})).exits(1).error["detail"]
