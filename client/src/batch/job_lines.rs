//! `--jobs-from`: a line of JSON for each job, as a program writes them. Its values are taken exactly as they are.

use std::rc::Rc;

use base64::prelude::{BASE64_STANDARD, Engine};
use gpudibs_jobs::placeholders::Point;
use serde::Deserialize;

use crate::failure::{Failure, Result};
use crate::request::JobInput;
use crate::sweep::{self, MOST_JOBS};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    /// Each key with its value, in the order in which they are to be shown.
    #[serde(default)]
    params: Vec<(String, String)>,
    stdin_base64: Option<String>,
}

/// Each job's parameters and standard input. `label` is what to call the text.
pub fn read(text: &str, label: &str) -> Result<Vec<(Point, JobInput)>> {
    let lines =
        Vec::from_iter(text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()).take(MOST_JOBS + 1));
    if lines.len() > MOST_JOBS {
        return Err(sweep::too_many());
    } else if lines.is_empty() {
        return Err(Failure::usage(format!("{label} has no job in it")));
    }
    let located = |failure: Failure, number: usize| {
        let message = format!("{label}, line {number}: {}", failure.message);
        failure.saying(message)
    };
    lines
        .into_iter()
        .map(|(line, number)| read_line(line).map_err(|failure| located(failure, number)))
        .collect()
}

fn read_line(line: &str) -> Result<(Point, JobInput)> {
    let Line { params, stdin_base64 } = serde_json::from_str(line).map_err(|error| {
        Failure::usage(error.to_string())
            .hint(r#"a line looks like {"params": [["lr", "0.1"]], "stdin_base64": "aGk="}"#)
    })?;
    let mut point = Point::new();
    for (key, value) in params {
        sweep::check_key(&key)?;
        if value.contains('\0') {
            return Err(Failure::usage(format!("the value of {key} has a NUL character in it")));
        } else if point.iter().any(|(other, _)| **other == key) {
            return Err(Failure::usage(format!("the key {key} is given twice")));
        }
        point.push((Rc::from(key), Rc::from(value)));
    }
    let bytes = stdin_base64.map(|text| BASE64_STANDARD.decode(text)).transpose();
    let bytes = bytes.map_err(|error| Failure::usage(format!("stdin_base64: {error}")))?;
    Ok((point, bytes.map_or(Ok(JobInput::Empty), JobInput::given)?))
}
