"""Package definition. Settings of the development tools are in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

PACKAGES = ["executor", "frontend", "models", "conf", "tools"]

setup(
    name="lockstep-tts",
    version="0.1.0",
    description="A torchrun training executor for speech models",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=PACKAGES + [f"{name}.*" for name in PACKAGES]),
    package_data={"": ["py.typed"], "conf": ["*.yaml", "demo_corpus/*/*"]},
    install_requires=[
        "torch>=2.9",
        "torchaudio>=2.9",
        "filelock",
        "matplotlib",
        "modelscope",
        "numpy",
        "pyarrow>=15",
        "pydantic>=2.7",
        "pyyaml",
        "requests",
        "soundfile>=0.12",
        "tensorboard",
        "tqdm",
    ],
    extras_require={
        "asr": ["transformers>=4.50"],
        "vocos": ["huggingface_hub"],
        "tokenizers": ["tokenizers"],
        "bench": ["accelerate", "lightning", "onnx", "onnxruntime"],
        "dev": [
            *("hypothesis", "mypy", "pytest", "ruff", "tokenizers", "types-PyYAML", "types-tqdm"),
            *("transformers>=4.50", "vocos"),  # Our Vocos is tested against that package.
        ],
    },
    entry_points={"console_scripts": ["lockstep = tools.cli:main"]},
)
