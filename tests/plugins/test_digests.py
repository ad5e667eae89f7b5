"""Which edits change the digest of a user's method, and that the Python version does not."""

import ast

import pytest

from tts_async.plugins import compute_digest, compute_partial_digest, digest_matches
from tts_async.plugins.legacy_unparse import PYTHON_VERSIONS, unparse_as
from tts_async.plugins.serialization import serialize_node

METHOD = """
import os, random, re
from tts_async import Method
PROMPT = "default"
HINTS = []

class Mine(Method):
    async def start(self, turn):
        return await turn.ask("answer")

    async def advance(self, turn, previous):
        return await turn.ask(PROMPT, hints=HINTS, draw=random.random(), home=os.sep, extra=extra)

"""
SET_PROMPT = "def configure(value):\n    global PROMPT\n    PROMPT = value\n"
HINTED_METHOD = """
from tts_async import Method

class Mine(Method):
    async def advance(self, turn, previous):
        return await turn.ask("critique", answer=f"{self.options['hint']}" + f"{'a'}\\"")
"""
# What the previous digest algorithm stored for HINTED_METHOD, by Python version.
LEGACY_DIGESTS = {"3.11": "1ea0547808a6", "3.13": "c4a2c158ba6d", "3.14": "1ea0547808a6"}


@pytest.fixture
def get_digest(tmp_path):
    def get_digest(code, member=None, helper=""):
        (tmp_path / "helper.py").write_text(helper)
        (tmp_path / "mine.py").write_text(code)
        return compute_digest(tmp_path / "mine.py", "Mine", member)

    return get_digest


@pytest.mark.parametrize(
    "code",
    [
        SET_PROMPT + "configure('OLD')",
        SET_PROMPT + "unused = configure('OLD')",
        SET_PROMPT + "def unused(value=configure('OLD')): pass",
        SET_PROMPT + "class Other:\n    value = 'OLD'\n    result = configure(value)",
        SET_PROMPT + "if __name__ != '__main__':\n    configure('OLD')",
        SET_PROMPT + "if __name__ == '__main__':\n    pass\nelse:\n    configure('OLD')",
        "def strip():\n    global PROMPT\n    PROMPT = 'OLD'\nunused = strip()",
        SET_PROMPT + "unused = dict(key=configure).get('key')('OLD')",
        SET_PROMPT + "from library import run\nrun = configure\nunused = run('OLD')",
        "import bisect\nunused = bisect.insort(HINTS, 'OLD')",
        "setattr(Mine, 'hint', 'OLD')",
        "Mine.hint = 'OLD'",
        "random.seed('OLD')",
        "globals()['PROMPT'] = 'OLD'",
        "alias = HINTS\nalias += ['OLD']",
        "def register(f):\n    HINTS.append(f)\n@register\ndef hint(): return 'OLD'",
        "class Hint:\n    def __init_subclass__(cls): HINTS.append(cls)\nclass First(Hint):\n    OLD = 1",
        "class Hint: pass\nclass First(Hint):\n    OLD = 1\nextra = Hint.__subclasses__()",
        "for PROMPT in ['OLD']: pass",
        "with open('OLD') as extra: pass",
        "unused = (PROMPT := 'OLD')",
        "match 'OLD':\n    case extra: pass",
        "extra = OLD = NEW = 1\ndel extra, OLD",
        "import OLD as extra",
        "from OLD import extra",
        "from OLD import *",
        "type extra = OLD",
        "HIDDEN = 'OLD'\ndef extra(name): return globals()[name]",
        "HIDDEN = 'OLD'\nextra = '{HIDDEN}'.format(**locals())",
        "'''OLD'''\nextra = __doc__",
        "def extra(value): return t'{value:>3} OLD'",
    ],
)
def test_relevant_module_level_code_changes_digest(get_digest, code):
    assert not digest_matches(get_digest(METHOD + code), get_digest(METHOD + code.replace("OLD", "NEW")))


@pytest.mark.parametrize(
    ("code", "helper"),
    [
        ("import helper\nhelper.TEXT = 'OLD'\nextra = helper.get", "def get(): return TEXT"),
        ("import helper\nunused = helper.configure('OLD')", SET_PROMPT),
        ("from helper import configure as run\nunused = run('OLD')", SET_PROMPT),
        ("import helper", "import random\nrandom.seed('OLD')"),
        ("import helper as h\nextra = getattr(h, 'TEXT')", "TEXT = 'OLD'"),
        ("import helper\nextra = helper.TEXT", "TEXT = 'OLD'"),
        ("from helper import TEXT as extra", "TEXT = 'OLD'"),
    ],
)
def test_imported_module_changes_digest(get_digest, code, helper):
    before = get_digest(METHOD + code, helper=helper)
    after = get_digest(METHOD + code.replace("OLD", "NEW"), helper=helper.replace("OLD", "NEW"))
    assert not digest_matches(before, after)


@pytest.mark.parametrize(
    ("first", "second", "matches"),
    [
        ("PROMPT = 'a'\n", "PROMPT = 'b'\n", False),
        ("HINTS.append(1)\n", "HINTS.append(2)\n", False),
        ("extra = len(HINTS)\n", "HINTS.append(2)\n", False),
        ("def extra(): return inner()\n", "def inner(): return 1\n", True),
    ],
)
def test_order_matters_only_for_side_effects_and_rebinding(get_digest, first, second, matches):
    assert digest_matches(get_digest(METHOD + first + second), get_digest(METHOD + second + first)) == matches


@pytest.mark.parametrize(
    "addition",
    [
        "# A comment.\n'''A string that documents a constant.'''",
        "    def output(self, state): return vote(state)\ndef vote(state): return state[:1]",
        "import json\nfrom random import sample\nPATTERN = re.compile('a')\nNAMES = [turn for turn in 'ab']",
        "class Other(Mine):\n    sizes = dict(states=2)\n    @staticmethod\n    def run(): print(PROMPT)",
        "from dataclasses import dataclass\n@dataclass(frozen=True)\nclass Unused:\n    size: int = 1",
        "def main(): print(globals())\nif __name__ == '__main__':\n    import helper\n    PROMPT = main()",
        "import numpy as np\nWEIGHTS = np.array([1, 2])",
        "from library import Client\nURL = 'http://localhost'\nclient = Client(URL)",
        "from library import retry\nclass Other(Method):\n    @retry(3)\n    def run(self): pass",
        "if TYPE_CHECKING:\n    from elsewhere import extra",
    ],
)
@pytest.mark.parametrize("member", [None, "start"])
def test_unrelated_code_does_not_change_digest(get_digest, addition, member):
    helper = "print('imported')"
    assert digest_matches(get_digest(METHOD, member, helper), get_digest(METHOD + addition, member, helper))


@pytest.mark.parametrize(
    "code",
    [
        "client = Client(api_key='OLD-password')",
        "os.environ['MY_API_KEY'] = 'OLD-password'",
        "os.environ.setdefault('MY_API_KEY', 'OLD-password')",
        "class Other(Method):\n    client = Client()\n    def run(self): return 'OLD'",
        "def configure():\n    'OLD'\nconfigure()",
    ],
)
def test_credentials_and_unused_code_do_not_change_digest(get_digest, code):
    assert digest_matches(get_digest(METHOD + code), get_digest(METHOD + code.replace("OLD", "NEW")))


def test_start_digest_covers_inherited_members_but_not_advance(get_digest):
    code = "import helper\nclass Mine(helper.Base):\n    def advance(self): return 'OLD'"
    base = "class Base:\n    def __init__(self): self.x = 'A'\n    def start(self): return self.x, 'B'"
    before = get_digest(code, "start", base)
    assert digest_matches(before, get_digest(code.replace("OLD", "NEW"), "start", base))
    for literal in ("'A'", "'B'"):
        assert not digest_matches(before, get_digest(code, "start", base.replace(literal, "'C'")))


def test_start_digest_excludes_library_calls_of_advance(get_digest):
    code = METHOD + (
        "import library\nclient = library.Client('OLD')\n@library.retry\ndef extra(): return client.OLD"
    )
    edited = code.replace("OLD", "NEW")
    assert digest_matches(get_digest(code, "start"), get_digest(edited, "start"))
    assert not digest_matches(get_digest(code), get_digest(edited))


def test_start_digest_covers_global_set_by_post_init(get_digest):
    code = (
        "@dataclass(frozen=True)\nclass Mine(Method):\n    def start(self): return PROMPT\n"
        f"    def __post_init__(self): configure('OLD')\n{SET_PROMPT}"
    )
    assert not digest_matches(get_digest(code, "start"), get_digest(code.replace("OLD", "NEW"), "start"))


@pytest.mark.parametrize("function", ["locals", "vars"])
def test_reading_locals_does_not_select_other_methods(get_digest, function):
    code = f"{METHOD}def extra(text): return '{{text}}'.format(**{function}())\n"
    assert digest_matches(get_digest(code), get_digest(code + "class Other(Method): pass"))


def test_false_and_none_patterns_have_different_digests(get_digest):
    code = METHOD + "def extra(value):\n    match value:\n        case False: return 1"
    assert not digest_matches(get_digest(code), get_digest(code.replace("False", "None")))


def test_serialization_and_digest_are_pinned(get_digest):
    code = "import a.b as c\nx = u'é', 10, 1.5, 2j, b'a', None, ..., f'{c!r:>3}', t'{ c }', {**c}"
    assert serialize_node(ast.parse(code).body) == (
        '[Import(names=[alias(asname="c",name="a.b")]),Assign(targets=[Name(id="x")],value=Tuple(el'
        "ts=[\"\\u00e9\",0xa,0x1.8000000000000p+0,0x1.0000000000000p+1j,b'61',null,...,JoinedStr(value"
        's=[FormattedValue(conversion=0x72,format_spec=JoinedStr(values=[">3"]),value=Name(id="c"))'
        ']),TemplateStr(values=[Interpolation(conversion=-0x1,value=Name(id="c"))]),Dict(keys=[null'
        '],values=[Name(id="c")])]))]'
    )
    assert get_digest(METHOD + SET_PROMPT + "configure('a')").startswith(
        "v2:cb57217645298fed9a29c5fe178b79ee|"
    )


def test_future_ast_field_counts_only_when_set():
    node = ast.parse("import a").body[0]
    expected = serialize_node(node)
    node._fields = (*node._fields, "flag", "items", "option")
    node.flag, node.items, node.option = 0, [], None
    assert serialize_node(node) == expected
    node.flag = 1
    assert serialize_node(node) != expected


@pytest.mark.parametrize("stored", LEGACY_DIGESTS.values())
def test_legacy_digest_matches_only_unchanged_code(get_digest, stored):
    assert digest_matches(stored, get_digest(HINTED_METHOD))
    assert not digest_matches(stored, get_digest(HINTED_METHOD.replace("hint", "tip")))


def test_partial_digest_matches_code_containing_excerpt(get_digest):
    excerpt = HINTED_METHOD.replace('"critique"', "ROLE")
    stored = compute_partial_digest(excerpt, "Mine")
    assert digest_matches(stored, get_digest(excerpt + "ROLE = 'critique'"))
    assert not digest_matches(stored, get_digest(HINTED_METHOD))
    assert digest_matches(f"{LEGACY_DIGESTS['3.13']} ...", get_digest(HINTED_METHOD))


# Each source is followed by the output of `ast.unparse` on Python 3.11.7, 3.12.1, 3.13.0 and 3.14.
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("f\"{d['k']}\\n\"", ["f\"{d['k']}\\n\"", "f'{d['k']}\\n'", "f'{d['k']}\\n'", "f\"{d['k']}\\n\""]),
        (
            'f"""{d[\'k\']} "a" """',
            ['f"""{d[\'k\']} "a" """', "f'{d['k']} \"a\" '", "f'{d['k']} \"a\" '", 'f"""{d[\'k\']} "a" """'],
        ),
        (
            'f"""{f"{d[\'k\']}"}"""',
            ['f"""{f"{d[\'k\']}"}"""', "f'{f'{d['k']}'}'", "f'{f'{d['k']}'}'", 'f"""{f"{d[\'k\']}"}"""'],
        ),
        ('f"{x:\'^9}"', ['f"{x:\'^9}"', "f'{x:'^9}'", "f'{x:\\'^9}'", 'f"{x:\\\'^9}"']),
        (
            'f"\\\'\\\'\\\' {x} \\"\\"\\""',
            [
                "f'''\\'\\'\\' {x} \"\"\"'''",
                "f'''\\'\\'\\' {x} \"\"\"'''",
                "f'''\\'\\'\\' {x} \"\"\"'''",
                "f'''\\'\\'\\' {x} \"\"\"'''",
            ],
        ),
    ],
)
def test_f_strings_are_unparsed_per_python_version(source, expected):
    assert [unparse_as(ast.parse(source), version) for version in PYTHON_VERSIONS] == expected
