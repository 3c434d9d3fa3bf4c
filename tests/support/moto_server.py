"""`python -m tests.support.moto_server PORT`: moto's S3, with conditional writes made atomic."""

import io
import logging
import sys
import threading

from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wsgi import get_input_stream


def main(port):
    moto = create_backend_app("s3")  # Its dispatcher would list all its services for each request.
    lock = threading.Lock()

    def one_at_a_time(environ, start_response):
        environ["wsgi.input"] = io.BytesIO(get_input_stream(environ).read())
        with lock:
            return list(moto(environ, start_response))

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    make_server("127.0.0.1", port, one_at_a_time, threaded=True).serve_forever()


if __name__ == "__main__":
    main(int(sys.argv[1]))
