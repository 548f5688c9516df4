PYTHON_VERSION := $(file < .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
OLD_TRITON := $(VENV)/triton-3.6
DATA := runs/data
OPENMOJI_PACKAGE := $(DATA)/openmoji-17.0.0.tgz
TABLER_PACKAGE := $(DATA)/tabler-icons-3.57.0.tgz
STAMPS_ARCHIVE := $(DATA)/tuxpaint-stamps_2022.06.04.orig.tar.gz
APPS_FILES := $(DATA)/debian-Components-amd64.yml.gz $(DATA)/debian-icons-128x128.tar.gz
# apt's own mirror. On other systems, pass the URL of any Debian mirror.
DEBIAN_MIRROR ?= $(firstword $(shell apt-get indextargets --format '$$(REPO_URI)' 'Label: Debian' 2>/dev/null))
# By default DeepSpeed's launcher warns that it has no hostfile, and that it detected no GPU.
ACCELERATOR = $(shell $(BIN)/python -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')
DEEPSPEED = DS_ACCELERATOR=$(ACCELERATOR) $(BIN)/deepspeed --quiet

# Downloads the mirror's file at the path $(1) as the target.
define download_from_debian
	@test -n "$(DEBIAN_MIRROR)" || { echo "pass DEBIAN_MIRROR=URL, because apt names no Debian mirror" >&2; exit 1; }
	curl --fail --silent --show-error --location --create-dirs --output $@.partial $(DEBIAN_MIRROR:/=)/$(1)
	mv $@.partial $@
endef

.PHONY: demo emoji accuracy data test lint

demo: $(VENV)/.installed
	$(DEEPSPEED) train.py --fusion head

emoji: $(DATA)/openmoji
	$(DEEPSPEED) train.py --data $<

accuracy: data
	$(BIN)/python -m bench.accuracy $(ARGS)

data: $(DATA)/openmoji $(DATA)/tabler $(DATA)/tabler-by-family $(DATA)/apps $(DATA)/stamps

$(DATA)/openmoji: | $(OPENMOJI_PACKAGE) $(VENV)/.installed-resvg
	$(BIN)/python examples/build_emoji.py $(OPENMOJI_PACKAGE) $@

$(DATA)/tabler: | $(TABLER_PACKAGE) $(VENV)/.installed-resvg
	$(BIN)/python examples/build_tabler.py $(TABLER_PACKAGE) $@

$(DATA)/tabler-by-family: | $(TABLER_PACKAGE) $(VENV)/.installed-resvg
	$(BIN)/python examples/build_tabler.py --by-family $(TABLER_PACKAGE) $@

$(DATA)/apps: | $(APPS_FILES) $(VENV)/.installed-resvg
	$(BIN)/python examples/build_apps.py $(APPS_FILES) $@

$(DATA)/stamps: | $(STAMPS_ARCHIVE) $(VENV)/.installed-resvg
	$(BIN)/python examples/build_stamps.py $(STAMPS_ARCHIVE) $@

# With the descriptions in another language, as in `make runs/data/stamps-ja`.
$(DATA)/stamps-%: | $(STAMPS_ARCHIVE) $(VENV)/.installed-resvg
	$(BIN)/python examples/build_stamps.py --language $* $(STAMPS_ARCHIVE) $@

$(STAMPS_ARCHIVE):
	$(call download_from_debian,pool/main/t/tuxpaint-stamps/$(@F))

$(DATA)/debian-%.gz:
	$(call download_from_debian,dists/bookworm/main/dep11/$*.gz)

$(DATA)/openmoji-%.tgz:
	mkdir -p $(@D) && cd $(@D) && npm pack --silent openmoji@$*

$(DATA)/tabler-icons-%.tgz:
	mkdir -p $(@D) && cd $(@D) && npm pack --silent @tabler/icons@$*

test: $(VENV)/.installed-dev $(OLD_TRITON)
	MUAP_TEST_OLD_TRITON=$(abspath $(OLD_TRITON)) MUAP_TEST_FRESH_VENV=1 \
		$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python$(PYTHON_VERSION):
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null || { \
		echo "muap-fast needs Python $(PYTHON_VERSION), and '$(PYTHON)' is absent or another version. onnxruntime and DALI have no build for a later one."; \
		echo "Install it with 'uv python install $(PYTHON_VERSION)', 'pyenv install $(PYTHON_VERSION)' or your system's packages, or name it: make PYTHON=/path/to/python"; \
		exit 1; } >&2
	@test ! -e $(BIN)/python || { echo "$(VENV) has another Python than $(PYTHON_VERSION): remove it, or pass VENV=DIR" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-resvg: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet resvg-py
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev,dali]'
	touch $@

# The oldest Triton that we support, kept apart: the tests compile the kernels under it too.
$(OLD_TRITON): | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ 'triton==3.6.*'
