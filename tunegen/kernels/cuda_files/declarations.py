"""Split C++ into its top-level declarations. This matches brackets, and knows no more of the language."""

import re
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""(?P<comment> //(?:\\\n|[^\n])* | /\*.*?\*/ )
      | (?P<directive> ^[ \t]*\#(?:\\\n|"[^"\n]*"|//[^\n]*|/\*.*?\*/|[^\n])* )
      | R"(?P<fence>\w*)\(.*?\)(?P=fence)" | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])+'
      | \d[\w.']* | \w+ | <<< | :: | -> | \S""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
# These read a head, whose tokens are joined by spaces and whose brackets are empty.
_OPENS_A_SCOPE = re.compile(r'(inline )?namespace( [\w:]+)*|extern "C"')
_OPENS_A_BODY = re.compile(r".*\( \)( const| noexcept| override)*( -> .*)?")
_MACRO_CALL = re.compile(r"[A-Z_][A-Z0-9_]* \( \)")
_TEMPLATE_HEADER = re.compile(r"^template <.*? > (?=\w)")
_FUNCTION_NAME = re.compile(r" (?!__\w+__|alignas|decltype|noexcept|operator)(\w+) (?:< [^()]* > )?\(")


@dataclass
class Declaration:
    start: int
    namespaces: list[str]
    end: int = 0
    body: int | None = None  # just after a function's opening brace
    head: str = ""  # what stands outside all brackets, up to a function's body
    tokens: list[str] = field(default_factory=list)

    @property
    def function_names(self) -> list[str]:
        """Its own name is the last, after those of any macros. A variable or a type has none."""
        return _FUNCTION_NAME.findall(_TEMPLATE_HEADER.sub("", self.head).partition(" = ")[0])


def tokens_of(text: str) -> list[str]:
    """Without comments and directives."""
    return [match[0] for match in _TOKEN.finditer(text) if not (match["comment"] or match["directive"])]


def directives_of(text: str) -> list[re.Match[str]]:
    return [match for match in _TOKEN.finditer(text) if match["directive"]]


def declarations_of(text: str) -> list[Declaration]:
    """Those inside namespaces too. If the branches of an #if leave a bracket open, the rest is not split."""
    found: list[Declaration] = []
    scopes: list[list[str]] = []  # the names that each open namespace adds
    current, depth = None, 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        if match["comment"] or match["directive"] or (current is None and token == ";"):
            continue
        if current and depth == 0 and _ends_a_macro_call(current, text[current.end : match.end()]):
            found.append(current)
            current = None
        if current is None and token == "}":
            del scopes[-1:]
            continue
        current = current or Declaration(match.start(), [name for scope in scopes for name in scope])
        if depth == 0 and token == "{" and _OPENS_A_SCOPE.fullmatch(current.head):
            scopes.append(re.findall(r"\w+", current.head.partition("namespace")[2]))
            current = None
            continue
        current.tokens.append(token)
        current.end = match.end()
        depth -= token in (")", "]", "}")
        if depth == 0 and token == "{" and _OPENS_A_BODY.fullmatch(current.head):
            current.body = match.end()
        elif depth == 0 and current.body is None:
            current.head = f"{current.head} {token}".lstrip()
        depth += token in ("(", "[", "{")
        if depth == 0 and (token == ";" or current.body):
            found.append(current)
            current = None
    return found


def _ends_a_macro_call(declaration: Declaration, following: str) -> bool:
    """A macro that writes whole declarations needs no semicolon."""
    return bool(_MACRO_CALL.fullmatch(declaration.head)) and "\n" in following and not following.endswith(("{", ";"))
