"""Package definition. Settings of the development tools are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
#: Each is installed as a subpackage of `lockstep`.
FOLDERS = ["executor", "frontend", "models", "conf", "tools"]
INNER = [name for folder in FOLDERS for name in (folder, *(f"{folder}.{n}" for n in find_packages(folder)))]
VERSION = re.findall(r'__version__ = "(.*)"', (ROOT / "lockstep" / "__init__.py").read_text())[0]
EXTRAS = {
    "8bit": ["torchao>=0.14"],
    "asr": ["opencc", "transformers>=4.50", "wetext>=0.1.8"],
    "bench": ["accelerate", "lightning", "onnx", "onnxruntime"],
    "codecs": ["snac", "transformers>=4.57.3"],
    # What a CosyVoice checkout imports to train. Its code needs these older versions.
    "cosyvoice": [
        *("HyperPyYAML>=1.2.3", "ruamel.yaml<0.19", "onnxruntime", "peft<0.18"),
        "transformers>=4.51.3,<5",
        *("conformer==0.3.2", "diffusers==0.29.0", "x-transformers==2.11.24", "openai-whisper", "pyworld"),
        *(
            "gdown",
            "hydra-core",
            "inflect",
            "librosa",
            "lightning",
            "pandas",
            "rich",
            "wetext>=0.1.8",
            "wget",
        ),
        "setuptools<81",  # pyworld imports pkg_resources.
    ],
    "japanese": ["pyopenjtalk-plus[onnxruntime]>=0.4.1.post10", "wetext>=0.1.8"],
    "lora": ["peft>=0.17"],
    "mandarin": ["pypinyin>=0.55", "wetext>=0.1.8"],
    "mlflow": ["mlflow-skinny", "sqlalchemy", "alembic"],  # Without a server, it logs into SQLite.
    "mos": ["distillmos"],
    "onnx": ["onnx", "onnxruntime", "onnxscript"],
    "phonemes": ["espeakng-loader", "phonemizer>=3.4"],  # Both bring in GPL-3.0 code.
    "prepare": [
        *("anyascii", "distillmos", "praatio>=6", "pysubs2>=1.7", "silero-vad>=6"),
        *("opencc", "transformers>=4.50", "wetext>=0.1.8"),
    ],
    "qwen3": ["qwen-tts==0.1.1"],  # It pins transformers 4.57.3.
    "s3": ["s3fs>=2025.3"],  # For another store, install its own package for fsspec, such as gcsfs.
    "seed_wer": ["zhconv"],  # Only Chinese needs it. It is under the GPL.
    "serve": ["fastapi>=0.115", "uvicorn>=0.30"],
    "tokenizers": ["tokenizers"],
    "vocos": [],  # Its download needs only what Lockstep itself installs.
    "wandb": ["wandb"],
}
DEV = [
    *(
        package
        for extra, packages in EXTRAS.items()
        if extra not in ("bench", "cosyvoice", "qwen3")
        for package in packages
    ),
    *("build", "hypothesis", "import-linter>=2.18", "pytest", "pytest-xdist>=3.8", "ruff"),
    *("mypy", "types-PyYAML", "types-tqdm"),
    "setuptools>=70.1",  # A test builds a wheel with it, offline.
    *("datasets", "lhotse", "webdataset"),  # We read what they write.
    *("HyperPyYAML>=1.2.3", "ruamel.yaml<0.19"),  # For the stand-in of CosyVoice.
    "selenium>=4.20",  # It drives Chromium through our pages.
    "openai",  # The tests of `serve` call it as apps do.
    "torchdata",  # We resume its loader by that loader's own state.
    "vocos",  # Our Vocos is tested against that package.
]

setup(
    name="lockstep-tts",
    version=VERSION,
    description="A torchrun training executor for speech models",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=["lockstep", "lockstep.migrations", *(f"lockstep.{name}" for name in INNER)],
    package_dir={"lockstep": "lockstep", **{f"lockstep.{folder}": folder for folder in FOLDERS}},
    package_data={"": ["py.typed", "**/*.html", "**/*.js", "*.yaml"], "lockstep.conf": ["demo_corpus/*/*"]},
    install_requires=[
        "torch>=2.9",
        "torchaudio>=2.9",
        "av>=17",
        "chardet>=7.7,<8",
        "filelock",
        "fsspec>=2025.3",
        "huggingface_hub",
        "jinja2",
        "langcodes[data]",
        "matplotlib",
        "modelscope>=1.18",
        "num2words",
        "numpy",
        "psutil",
        "py3langid>=0.4",
        "pyarrow>=15",
        "pydantic>=2.7",
        "pyyaml",
        "rapidfuzz>=3",
        "regex",
        "requests>=2.33",  # Earlier ones warn about chardet 7.
        "safetensors",
        "soundfile>=0.12",
        "tensorboard",
        "tqdm",
        "xxhash",
    ],
    extras_require={**EXTRAS, "dev": DEV},
    entry_points={"console_scripts": ["lockstep = lockstep.tools.cli:main"]},
)
