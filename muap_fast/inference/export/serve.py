"""Serves the ONNX model in this directory over HTTP. The API is described at /docs.

pip install -r requirements.txt
python serve.py --port 8000
"""

import argparse

from muap_fast.inference.export.predict import Predictor
from muap_fast.inference.serving.server import run_server
from muap_fast.inference.serving.settings import add_server_arguments, get_server_settings


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves the model over HTTP.", allow_abbrev=False)
    add_server_arguments(parser)
    settings = get_server_settings(parser.parse_args())
    try:
        run_server(Predictor, ValueError, settings)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        parser.exit(130)


if __name__ == "__main__":
    main()
