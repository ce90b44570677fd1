"""One way in for both kinds of vocabulary."""

from noria.formats.vocabulary import GgufVocabulary, Vocabulary
from noria.text import from_folder, from_gguf
from noria.text.lexicon import Lexicon


def read_lexicon(vocabulary: Vocabulary, rule: str | None = None) -> Lexicon:
    if isinstance(vocabulary, GgufVocabulary):
        return from_gguf.read_lexicon(vocabulary, rule)
    return from_folder.read_lexicon(vocabulary.source, rule)


def read_template(vocabulary: Vocabulary, name: str = "default") -> str | None:
    if isinstance(vocabulary, GgufVocabulary):
        return from_gguf.read_template(vocabulary, name)
    return from_folder.read_template(vocabulary.source, name)
