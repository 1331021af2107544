"""Copies the files that the server needs, and no others, from a Hugging Face id or a folder to S3.

python deploy/upload_model.py HuggingFaceTB/SmolLM2-360M-Instruct s3://my-bucket/smollm2
"""

import argparse
import posixpath
import sys

import boto3
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError

from paged_common.sources.model_files import model_files
from paged_inference_engine import SetupError

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("url", help="s3://bucket/prefix")
args = parser.parse_args()
if not args.url.startswith("s3://"):
    parser.error(f"{args.url} is not of the form s3://bucket/prefix")
bucket, _, prefix = args.url.removeprefix("s3://").partition("/")
try:
    s3 = boto3.client("s3")
    for name, path in model_files(args.model, weights=True).items():
        print(f"Uploading {name}", flush=True)
        s3.upload_file(str(path), bucket, posixpath.join(prefix, name))
except (SetupError, Boto3Error, BotoCoreError, ClientError) as error:
    sys.exit(f"error: {error}")
