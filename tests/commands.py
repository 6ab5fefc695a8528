"""Runs the command line, and reads its tables."""

import csv
import io

from fastcl.cli import main


def run(capsys, command, status=0):
    assert main(command.split()) == status
    return capsys.readouterr()


def column(text, name):
    return [row[name] for row in csv.DictReader(io.StringIO(text))]
