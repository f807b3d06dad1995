//! `{KEY.FIELD}`: a field of the JSON file that an `--each` key stands for.

use std::ffi::OsStr;
use std::path::Path;

use gpudibs_pool::text;
use serde_json::Value;

use super::Point;
use crate::failure::{Failure, Result};

/// The point, with a further key for each field that the texts mention.
pub fn added_to<'a>(
    point: &Point,
    file_keys: &[&str],
    texts: impl Iterator<Item = &'a OsStr>,
) -> Result<Point> {
    let mut point = point.clone();
    for text in texts.filter(|_| !file_keys.is_empty()).map(OsStr::to_string_lossy) {
        for (at, _) in text.match_indices('{').filter(|(at, _)| !text[..*at].ends_with('$')) {
            let name = text[at + 1..].split_once('}').map_or("", |(name, _)| name);
            let of_file = |(key, file): &(std::rc::Rc<str>, std::rc::Rc<str>)| {
                Some((
                    file.clone(),
                    name.strip_prefix(&**key)?.strip_prefix('.').filter(|_| file_keys.contains(&&**key))?,
                ))
            };
            if let Some((file, field)) =
                point.iter().find_map(of_file).filter(|_| point.iter().all(|(key, _)| **key != *name))
            {
                point.push((name.into(), read(Path::new(&*file), field)?.into()));
            }
        }
    }
    Ok(point)
}

fn read(file: &Path, field: &str) -> Result<String> {
    let fault = |why: String| Failure::usage(format!("{}: {why}", file.display()));
    let whole: Value = serde_json::from_str(&text::read(file).map_err(Failure::as_usage)?)
        .map_err(|error| fault(format!("it is not JSON: {error}")))?;
    let mut value = &whole;
    for part in field.split('.') {
        value = value.get(part).or_else(|| value.get(part.parse::<usize>().ok()?)).ok_or_else(|| {
            let nearest =
                value.as_object().and_then(|object| text::nearest(part, object.keys().map(String::as_str)));
            fault(format!(
                "it has no field {field}{}",
                nearest.map(|it| format!("; the nearest to {part} is {it}")).unwrap_or_default()
            ))
        })?;
    }
    match value {
        Value::String(text) if !text.contains('\0') => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(fault(format!("{field} is not a number, a text or a truth value"))),
    }
}
