//! JSON as Python writes it, with `NaN` and `Infinity`, read so that each number keeps its spelling.
//!
//! The helper does not use this. It is in a library so that it can be fuzzed.

use std::sync::LazyLock;

use gpudibs_policy::InvalidValue;
use regex::bytes::{Captures, Regex, RegexBuilder};
use serde_json::Value;

/// A value in a file of metrics or of settings.
#[derive(Clone, Debug, PartialEq)]
pub enum Datum {
    Null,
    Truth(bool),
    /// As the file spells it.
    Number(String),
    Text(String),
    List(Vec<Datum>),
    Fields(Vec<(String, Datum)>),
}

/// Matches a JSON string or a number. Strings are matched so that digits inside them are not taken for numbers.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?s)"(?:[^"\\]|\\.)*"|-?(?:NaN|Infinity|[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)"#;
    RegexBuilder::new(pattern).unicode(false).build().expect("the pattern is valid")
});

/// Each number is made a string that starts with `#`, and each string is given a `'`, for serde to read.
pub fn parse(text: &str) -> Result<Datum, InvalidValue> {
    let marked = TOKEN.replace_all(text.as_bytes(), |token: &Captures| match &token[0] {
        [b'"', rest @ ..] => [b"\"'", rest].concat(),
        number => [b"\"#", number, b"\""].concat(),
    });
    // The marks move the columns, but no line.
    let fault = |error: serde_json::Error| format!("it is not JSON, from line {}", error.line());
    serde_json::from_slice(&marked).map(unmark).map_err(|error| fault(error).into())
}

fn unmark(value: Value) -> Datum {
    let without_mark = |text: &str| text.chars().skip(1).collect();
    match value {
        Value::Null => Datum::Null,
        Value::Bool(truth) => Datum::Truth(truth),
        Value::Number(number) => Datum::Number(number.to_string()),
        Value::String(text) if text.starts_with('#') => Datum::Number(without_mark(&text)),
        Value::String(text) => Datum::Text(without_mark(&text)),
        Value::Array(items) => Datum::List(items.into_iter().map(unmark).collect()),
        Value::Object(fields) => Datum::Fields(
            fields.into_iter().map(|(key, value)| (without_mark(&key), unmark(value))).collect(),
        ),
    }
}

impl Datum {
    /// `None` for a list, for fields, and for null.
    pub fn spelling(&self) -> Option<String> {
        match self {
            Datum::Truth(truth) => Some(truth.to_string()),
            Datum::Number(text) | Datum::Text(text) => Some(text.clone()),
            Datum::Null | Datum::List(_) | Datum::Fields(_) => None,
        }
    }

    pub fn number(&self) -> Option<f64> {
        if let Datum::Number(text) = self { text.parse().ok() } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_spelling_and_strings_are_left_alone() {
        let number = |text: &str| Datum::Number(text.into());
        assert_eq!(
            parse(r##"[1.0e-4, 12345678901234567890123, -Infinity, NaN, "#1 \" NaN", true]"##),
            Ok(Datum::List(vec![
                number("1.0e-4"),
                number("12345678901234567890123"),
                number("-Infinity"),
                number("NaN"),
                Datum::Text("#1 \" NaN".into()),
                Datum::Truth(true),
            ]))
        );
        assert_eq!(parse("{\n\"a\": 1,\n"), Err("it is not JSON, from line 3".into()));
    }
}
