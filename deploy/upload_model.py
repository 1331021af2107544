"""Copies the files that the server needs, and no others, from a Hugging Face id or a folder to S3.

python deploy/upload_model.py HuggingFaceTB/SmolLM2-360M-Instruct s3://my-bucket/smollm2
"""

import argparse
import posixpath
import sys

import boto3

from paged_common.model_files import model_files
from paged_inference_engine import SetupError

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("url", help="s3://bucket/prefix")
args = parser.parse_args()
bucket, _, prefix = args.url.removeprefix("s3://").partition("/")
try:
    files = model_files(args.model, weights=True)
except SetupError as error:
    sys.exit(str(error))
s3 = boto3.client("s3")
for name, path in files.items():
    print(f"Uploading {name}", flush=True)
    s3.upload_file(str(path), bucket, posixpath.join(prefix, name))
