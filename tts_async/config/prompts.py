"""Prompt templates with `{{name}}` placeholders."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tts_async.config import resources
from tts_async.errors import InputError
from tts_async.messages import Message
from tts_async.utils.text import decode_text

JUDGE_PROMPTS = ("judge_answer", "judge_reply")
_PLACEHOLDER = re.compile(r"\{\{\s*([A-Za-z_]\w*)\s*\}\}")
# Excludes the argument of a LaTeX command, as in \boxed{answer}.
_SINGLE_BRACE_NAME = re.compile(r"(?<![\w{])\{(\w+)\}")


class Prompts:
    """Templates by name. Those that belong to one named experiment are under `experiment/name`."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self.texts = dict(texts)
        # Literal text at even indices, and placeholder names at odd indices.
        self._pieces = {name: _PLACEHOLDER.split(text) for name, text in texts.items()}

    def for_experiment(self, experiment_name: str | None) -> Prompts:
        """Return these prompts with the overrides of `experiment_name` applied."""
        prefix = f"{experiment_name}/"
        overrides = {
            name.removeprefix(prefix): text for name, text in self.texts.items() if name.startswith(prefix)
        }
        return Prompts(self.texts | overrides) if experiment_name and overrides else self

    def get_placeholders(self, name: str) -> Sequence[str]:
        """Return the placeholder names in the template `name`, or none if there is no such template."""
        return self._pieces.get(name, [])[1::2]

    def render_messages(self, name: str, values: Mapping[str, object]) -> list[Message]:
        """Return the template `name`, filled with `values`, as a single user message."""
        return [Message("user", self.render(name, **values))]

    def render(self, name: str, /, **values: object) -> str:
        """Fill the template `name` with `values` in one pass, so that braces in the values are unchanged."""
        if name not in self._pieces:
            raise InputError(f"There is no prompt {name!r}. Put {name}.txt in the job's `prompts` directory.")
        pieces = self._pieces[name].copy()
        try:
            pieces[1::2] = [str(values[placeholder]) for placeholder in pieces[1::2]]
        except KeyError as error:
            raise InputError(
                f"{name}.txt uses {_format_placeholder(error.args[0])}, which is not given to it. "
                f"Use any of: {', '.join(values)}."
            ) from None
        return "".join(pieces)


def load_prompts(
    job_directory: str | None = None,
    experiment_directories: Mapping[str, str] = {},
    *,
    has_custom_judge: bool = False,
) -> Prompts:
    """Return the built-in prompts, overridden or extended by the `.txt` files in the given directories.

    `experiment_directories` maps an experiment's name to the directory of its prompts. With
    `has_custom_judge`, the judge's prompts may have other placeholders, which `Judge.values` fills.
    """
    builtin_texts = {
        file.stem: _read_template(file) for file in sorted(resources.PROMPTS_DIRECTORY.glob("*.txt"))
    }
    texts = dict(builtin_texts)
    # Keyed by the prefix that the names of each directory's templates get.
    directories = {"": job_directory} if job_directory else {}
    directories |= {f"{name}/": path for name, path in experiment_directories.items()}
    for prefix, directory in directories.items():
        for file in sorted(Path(directory).glob("*.txt", case_sensitive=False)):
            name = file.stem.lower() if file.stem.lower() in builtin_texts else file.stem
            text = _read_template(file)
            if name in builtin_texts and not (has_custom_judge and name in JUDGE_PROMPTS):
                _check_placeholders(file, text, builtin_texts[name])
            texts[prefix + name] = text
    return Prompts(texts)


def _read_template(file: Path) -> str:
    return decode_text(file.read_bytes(), file).strip()


def _format_placeholder(name: str) -> str:
    return "{{" + name + "}}"


def _check_placeholders(file: Path, text: str, builtin_text: str) -> None:
    """Raise InputError unless `text`, read from `file`, can be filled with the values of `builtin_text`."""
    available_names, used_names = set(_PLACEHOLDER.findall(builtin_text)), set(_PLACEHOLDER.findall(text))
    if unknown_names := used_names - available_names:
        choices = ", ".join(map(_format_placeholder, sorted(available_names))) or "no placeholder"
        raise InputError(
            f"{file}: {_format_placeholder(min(unknown_names))} is unknown. This prompt takes {choices}."
        )
    if single_brace_names := available_names.intersection(_SINGLE_BRACE_NAME.findall(text)) - used_names:
        name = min(single_brace_names)
        raise InputError(
            f"{file}: {{{name}}} would be sent literally. Write double braces: {_format_placeholder(name)}."
        )
    if available_names and not used_names:
        raise InputError(
            f"{file} has no placeholder, so the model would never see the problem. "
            f"Write placeholders with double braces, such as {_format_placeholder(max(available_names))}."
        )
