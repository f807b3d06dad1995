//! The error of every parser for a value that someone has typed or saved.

use std::fmt;

/// Says what is wrong with a value, in words for the person who wrote it. No code acts on the kind of mistake.
#[derive(Clone, Debug, PartialEq)]
pub struct InvalidValue(String);

impl fmt::Display for InvalidValue {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for InvalidValue {}

impl From<String> for InvalidValue {
    fn from(why: String) -> InvalidValue {
        InvalidValue(why)
    }
}

impl From<&str> for InvalidValue {
    fn from(why: &str) -> InvalidValue {
        InvalidValue(why.into())
    }
}

impl From<InvalidValue> for String {
    fn from(error: InvalidValue) -> String {
        error.0
    }
}
