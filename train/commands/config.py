"""`megapos config`: prints the config that `megapos train` would use here, and writes nothing."""

import argparse
from dataclasses import asdict

from ..run.command import compose_command
from ..settings.compose import add_config_arguments
from ..settings.suggestions import unknown_flag


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "megapos config",
        description="Print every setting as `megapos train` would use it on this machine, with the layout, "
        "the learning rate and all else that is left open filled in. It writes nothing.",
    )
    add_config_arguments(parser)
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        raise unknown_flag(unknown[0])
    command, stated = compose_command(arguments.overrides, arguments.config_dir, arguments.config_name)

    import yaml

    from ..run.preparation import preview

    text = yaml.safe_dump(asdict(preview(command, stated)), sort_keys=False, allow_unicode=True)
    print(text.replace("${", "\\${"), end="")  # or Hydra would read it back as an interpolation
