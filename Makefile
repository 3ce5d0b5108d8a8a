# make demo        builds and runs the example on the best device
# make test        installs what the tests need, under .tools/, and runs them all
# make test-NAME   runs the suite in tests/NAME alone (or test-example)
# make check-gpu   runs the conformance suite on this machine's GPU, and fails without one
# make lint        checks the format, and runs each language's linter
# make format      rewrites the sources in the project's format

FOLDERS := $(sort $(dir $(wildcard tests/*/CMakeLists.txt tests/*/test_*.py tests/*/run)))
SUITES := $(FOLDERS:tests/%/=%) example

.PHONY: demo test check-gpu lint format clean $(SUITES:%=test-%)
.NOTPARALLEL:

demo:
	@tools/demo.sh

test:
	@tools/test.sh $(SUITES)

$(SUITES:%=test-%): test-%:
	@tools/test.sh $*

check-gpu:
	@tools/check_gpu.sh

lint:
	@tools/lint.sh

format:
	@tools/lint.sh --format

clean:
	rm -rf build build-lint build-arm
