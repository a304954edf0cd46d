"""Each guide becomes a regular expression for some of what it allows."""

import json

import regex


def _example(schema):
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type", "object") == "object":
        return {name: _example(inner) for name, inner in schema.get("properties", {}).items()}
    return {"string": "a", "integer": 1, "number": 1.5, "boolean": True, "array": [], "null": None}[schema["type"]]


class Grammar:
    @staticmethod
    def from_regex(regex_string):
        try:
            return regex.compile(regex_string)
        except regex.error as error:
            raise RuntimeError(f"Regex parsing error: {error}") from error

    @staticmethod
    def from_json_schema(schema):
        try:
            return regex.compile(regex.escape(json.dumps(_example(json.loads(schema)))))
        except (ValueError, KeyError, AttributeError) as error:
            raise RuntimeError(f"Failed to parse JSON schema: {error!r}") from error

    @staticmethod
    def from_ebnf(ebnf_string):
        if not (words := regex.findall(r'"([^"]*)"', ebnf_string)) or "root" not in ebnf_string:
            raise RuntimeError("EBNF parser error: no root rule")
        return regex.compile("|".join(map(regex.escape, words)))
