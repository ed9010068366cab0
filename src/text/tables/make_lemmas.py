"""Writes lemmas.tsv from WordNet 3.0: python make_lemmas.py /usr/share/wordnet > lemmas.tsv

A form goes to the lemma that WordNet's tagged texts use most, and stays if it is used more as a word of its own.
Stored models rely on the table, so this records how it was made; it is not for changing it.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

PARTS = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}
# They look inflected, and WordNet lacks them or rates them too low.
FIXED = {"his", "its", "this", "hers", "ours", "yours", "theirs", "yes", "news", "thanks", "might", "data", "media"}
LONGEST_COMPARED_ADJECTIVE = 6


def is_word(text: str) -> bool:
    return re.fullmatch("[a-z]{2,}", text) is not None


def regular_forms(lemma: str, part: str) -> Iterator[str]:
    ends_in_y = re.search("[^aeiou]y$", lemma) is not None
    stem = lemma[:-1] + "i" if ends_in_y else lemma.removesuffix("e")
    if part == "verb" or (part == "noun" and len(lemma) > 2):
        takes_es = ends_in_y or re.search("(s|x|z|ch|sh)$", lemma) or (part == "verb" and re.search("[^o]o$", lemma))
        yield stem + "es" if takes_es else lemma + "s"
    if part == "noun" and lemma.endswith("man") and lemma != "human":
        yield lemma[:-2] + "en"
    if re.fullmatch("[^aeiou]*[aeiou][^aeiouwxy]", lemma):
        return  # It doubles its last letter, and WordNet lists that: "hopping", not "hoping".
    if part == "verb":
        yield stem + "ed"
        yield (lemma if lemma == "be" else re.sub("(?<![eoy])e$", "", lemma)) + "ing"
    if part == "adj" and 2 < len(lemma) <= LONGEST_COMPARED_ADJECTIVE:
        yield from (stem + "er", stem + "est")


def lemmas(folder: Path) -> dict[str, str]:
    def rows(name: str) -> list[list[str]]:
        return [line.split() for line in (folder / name).read_text().splitlines() if not line.startswith(" ")]

    uses: Counter[tuple[str, str]] = Counter()
    for sense, _, count in rows("cntlist.rev"):
        lemma, kind = sense.split("%")
        uses[lemma, PARTS[kind[0]]] += int(count)
    parts = sorted(set(PARTS.values()))
    words = {row[0] for part in parts for row in rows(f"index.{part}")}
    irregular = [(row[0], lemma, part) for part in parts for row in rows(f"{part}.exc") for lemma in row[1:]]
    has_own_past = {lemma for form, lemma, part in irregular if part == "verb" and not form.endswith("s")}

    candidates = defaultdict(list)
    for form, lemma, part in irregular:
        candidates[form].append((uses[lemma, part], lemma))
    for (lemma, part), used in uses.items():
        for form in regular_forms(lemma, part):
            # "seed" is not a past of "see", nor "number" a degree of "numb".
            if not (form in words and (part == "adj" or (lemma in has_own_past and form.endswith("ed")))):
                candidates[form].append((used, lemma))

    table = {}
    for form, choices in candidates.items():
        used, lemma = max(choices)
        is_own_word = form in words and sum(uses[form, part] for part in parts) >= used
        if is_word(form) and is_word(lemma) and form != lemma and form not in FIXED and not is_own_word:
            table[form] = lemma
    # A lemma is its own lemma, so that cleaning twice changes nothing more.
    table = {form: table.get(lemma, lemma) if form.endswith("ings") else lemma for form, lemma in table.items()}
    return {form: lemma for form, lemma in table.items() if lemma not in table}


def main() -> None:
    folder = Path(sys.argv[1])
    print("# Each line is a lemma, a tab, and its forms. Made by make_lemmas.py from WordNet 3.0, on these terms:")
    for line in (folder / "index.verb").read_text().splitlines():
        if line.startswith(" "):
            print(re.sub(r"^ *\d+", "#", line).rstrip())
    forms = defaultdict(list)
    for form, lemma in sorted(lemmas(folder).items()):
        forms[lemma].append(form)
    for lemma in sorted(forms):
        print(f"{lemma}\t{' '.join(forms[lemma])}")


if __name__ == "__main__":
    main()
