"""Every check. Plain `nox` runs the default ones; `nox --list` shows them all.

Arguments after `--` go to pytest, or to the benchmarks.
"""

import configparser
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import nox

nox.needs_version = ">=2026.12.24"
nox.options.default_venv_backend = "uv|virtualenv"

ROOT = Path(__file__).parent.resolve()
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
EXTRAS = PROJECT["project"]["optional-dependencies"]
EXAMPLE = ROOT / "examples" / "plugin"
KINDS = ("impurity", "splitter", "loss", "metric", "model", "resampler", "transform")
CONFORMANCE = "tests/core/testing/test_built_ins.py"

# Each plugin, and the others that it reaches through the registry under its default settings.
PLUGINS = {
    "bagging": ("cart", "impurity"),
    "boosting": (),
    "calibration": ("boosting",),
    "cart": ("impurity",),
    "ensemble": ("bagging", "boosting", "cart", "impurity"),
    "export": (),
    "impurity": (),
    "knn": (),
    "logistic": (),
    "metrics": (),
    "mlp": (),
    "preprocess": (),
    "sklearn": (),
}
PEER_PYTHON = "3.12"
# intelex's LogisticRegression fails with scikit-learn 1.10.
EXTERNAL_PEERS = ("catboost", "glum", "scikit-learn-intelex", "scikit-learn<1.10", "ydf")
ONNXRUNTIME_PYTHON, ONNXRUNTIME = "3.14", "onnxruntime>=1.32"
CORE_ONLY_TESTS = ("tests/core/reading", "tests/core/test_alone.py")

built_wheels = []


@nox.session
def lint(session):
    """Style, formatting and the import layers."""
    session.install(*(tool for tool in EXTRAS["lint"] if tool.startswith(("ruff", "import-"))))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    sources = [ROOT / "core" / "src", *ROOT.glob("plugins/*/src"), EXAMPLE / "src"]
    session.run("lint-imports", env={"PYTHONPATH": os.pathsep.join(map(str, sources))})


@nox.session
def types(session):
    """mypy --strict on the source, then on code that uses the wheel as a third party would."""
    install_wheel(session, "lint,tune,export")
    session.run("mypy")
    session.run("mypy", "tests/types")


@nox.session
def tests(session):
    """The tests, the docs' code and the example scripts, against the built wheel."""
    install_wheel(session, "test")
    run_pytest(session)


@nox.session
def third_party(session):
    """The example plugin and a new plugin of each kind, installed on top, tested and typed."""
    install_wheel(session)
    session.chdir(make_empty_directory(session, "plugins"))
    for kind in KINDS:
        session.run("kodachi", "plugins", "new", f"new-{kind}", "--kind", kind, silent=True)
    shutil.copytree(EXAMPLE, "example")
    plugins = sorted(Path().iterdir())
    session.install(*(f"./{plugin}[test]" for plugin in plugins))
    session.run("mypy", "--strict", *Path().glob("*/src/*"), *Path().glob("*/tests"))
    session.run("pytest", "-q", "-c", os.devnull, "--rootdir=.", *plugins, *session.posargs)


@nox.session(default="KODACHI_TEST_ENGINES" in os.environ)
def engines(session):
    """The export tests, in onnxruntime and in a temporary PostgreSQL server. Needs `initdb`."""
    install_wheel(session, "test", "psycopg[binary]")
    session.env["KODACHI_ONNXRUNTIME_PYTHON"] = install_onnxruntime(session)
    with start_postgres(session) as url:
        session.env["KODACHI_POSTGRES_URL"] = url
        run_pytest(session, "tests/plugins/export", "-k", "onnxruntime or postgres")


@nox.session(default=False)
def lowest(session):
    """The tests with every dependency at its declared lower bound."""
    declared = [
        *PROJECT["project"]["dependencies"],
        *EXTRAS["dask"],
        *EXTRAS["export"],
        *EXTRAS["sklearn"],
    ]
    pins = [requirement.partition(",")[0].replace(">=", "==") for requirement in declared]
    install_wheel(session, "test", *pins)
    run_pytest(session)


@nox.session(default=False)
def bounds(session):
    """The tests, with every index in every kernel checked."""
    session.env["NUMBA_BOUNDSCHECK"] = "1"
    tests(session)


@nox.session(default=False)
def no_avx2(session):
    """The tests, with kernels, NumPy and OpenBLAS limited to an x86-64 CPU without AVX2."""
    session.env["NUMBA_CPU_NAME"] = "x86-64-v2"
    session.env["NUMBA_CPU_FEATURES"] = "+sse4.2,+popcnt"
    session.env["NPY_DISABLE_CPU_FEATURES"] = "X86_V3,X86_V4,AVX512_ICL,AVX512_SPR"
    session.env["OPENBLAS_CORETYPE"] = "Nehalem"
    tests(session)


@nox.session(default=False)
def docs(session):
    """Build the manual and the API reference into build/site. Fails on an undocumented name."""
    install_wheel(session, "test,docs")
    run_pytest(session, "tests/docs/test_docstrings.py")
    session.run("zensical", "build", "--strict", "--config-file", ".zensical.toml")


@nox.session(default=False)
def core(session):
    """Core, with every plugin package removed and no extra installed."""
    remove_other_plugins(session, install_wheel(session, "", "pytest-xdist", "hypothesis"), ())
    run_pytest(session, CONFORMANCE, *CORE_ONLY_TESTS)


@nox.session(default=False)
def plugins(session):
    """Each plugin with only the packages that it needs, through the conformance suite."""
    wheel = install_wheel(session, "", "pytest-xdist", "hypothesis")
    for plugin, dependencies in PLUGINS.items():
        remove_other_plugins(session, wheel, (plugin, *dependencies))
        session.run("pytest", "-q", CONFORMANCE, *session.posargs)


@nox.session(default=False)
def install(session):
    """The directory, a wheel and the git repository each give a product that compiles nothing."""
    wheel = install_wheel(session)
    home, cache = make_empty_directory(session, "home"), make_empty_directory(session, "cache")
    home.chmod(0o555)
    environment = {"HOME": str(home), "KODACHI_CACHE": str(cache)}
    session.chdir(make_empty_directory(session, "outside"))
    penguins = ROOT / "examples" / "data" / "penguins.csv"
    for source in (wheel, ROOT, f"git+{ROOT.as_uri()}"):
        session.install("--force-reinstall", "--no-deps", str(source))
        session.run("kodachi", "plugins", "new", f"from-{len(list(Path().iterdir()))}")
        session.run(
            "kodachi", "compare", penguins, "--target=species", "--finalize", env=environment
        )
        if compiled_files := [path.name for path in cache.iterdir()]:
            session.error(f"The first run after installing {source} compiled {compiled_files}.")


@nox.session(default=False)
def bench(session):
    """The benchmarks, beside the peers."""
    install_wheel(session, "bench")
    environment = {
        "PYTHONPATH": "tests",
        "KODACHI_PEER_PYTHON": install_external(session, "peers", PEER_PYTHON, *EXTERNAL_PEERS),
        "KODACHI_ONNXRUNTIME_PYTHON": install_onnxruntime(session),
    }
    session.run("python", "-m", "benchmarks", *session.posargs, env=environment)


def install_external(session, name, python_version, *packages):
    """Install packages that have no build for this Python, and return their interpreter."""
    directory = session.cache_dir.resolve() / name
    python = str(directory / "bin" / "python")
    session.install("uv")
    session.run("uv", "venv", "--allow-existing", "--python", python_version, directory)
    session.run("uv", "pip", "install", "--python", python, *packages)
    return python


def install_onnxruntime(session):
    return install_external(session, "onnxruntime", ONNXRUNTIME_PYTHON, ONNXRUNTIME)


@contextmanager
def start_postgres(session):
    """Run a PostgreSQL server on loopback, in a temporary directory, and yield its URL."""
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if initdb is None:
        session.error("PostgreSQL is not installed: `initdb` is not on PATH.")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    password = secrets.token_hex()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:

        def run_program(name, *arguments):
            program = Path(initdb).resolve().with_name(name)
            subprocess.run(
                [program, "-D", "data", *arguments], check=True, cwd=directory, user=user
            )

        Path(directory, "password").write_text(password)
        for path in (directory, Path(directory, "password")) if user else ():
            shutil.chown(path, user)
        authentication = ("--username=kodachi", "--pwfile=password", "--auth=scram-sha-256")
        run_program("initdb", *authentication, "--encoding=UTF8", "--no-locale", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories="
        run_program("pg_ctl", "start", "--wait", "--log=log", "--options", options)
        try:
            yield f"postgresql://kodachi:{password}@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "--mode=immediate")


def install_wheel(session, extra="", *others):
    """Install the wheel. The first session builds it from the source archive, as in a release."""
    if not built_wheels:  # compiling its kernels takes a minute or two
        directory = make_empty_directory(session, "dist")
        requirements = [*PROJECT["build-system"]["requires"], *PROJECT["project"]["dependencies"]]
        session.install("build", *requirements)
        session.run(
            "python", "-m", "build", "--no-isolation", "--outdir", directory, ROOT, silent=True
        )
        built_wheels.extend(directory.glob("*.whl"))
    (wheel,) = built_wheels
    session.install(f"{wheel}[{extra}]" if extra else str(wheel), *others)
    session.install("--force-reinstall", "--no-deps", str(wheel))  # the environment may be reused
    return wheel


def remove_other_plugins(session, wheel, kept_plugins):
    """Leave the installed wheel with core and the plugins in `kept_plugins`."""
    session.install("--force-reinstall", "--no-deps", str(wheel))
    (entry_points_file,) = Path(session.virtualenv.location).rglob(
        "kodachi-*.dist-info/entry_points.txt"
    )
    points = configparser.ConfigParser()
    points.read(entry_points_file)
    for plugin in PLUGINS.keys() - set(kept_plugins):
        shutil.rmtree(entry_points_file.parents[1] / points["kodachi"].pop(plugin))
    entry_points_file.unlink()  # it may be a hard link into the installer's cache
    with entry_points_file.open("w") as file:
        points.write(file)


def make_empty_directory(session, name):
    directory = Path(session.create_tmp(), name).resolve()
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    return directory


def run_pytest(session, *selection):
    # A file's tests share kernels and clusters, so they stay in one process.
    session.run("pytest", "-q", "-n", "auto", "--dist=loadfile", *(session.posargs or selection))
