//! `{KEY.FIELD}`: a field of the JSON or YAML file that an `--each` key stands for.

use std::ffi::OsStr;
use std::path::Path;

use gpudibs_jobs::python_json::{self, Datum};
use gpudibs_jobs::yaml;
use gpudibs_pool::text;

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
    let is_yaml = file
        .extension()
        .is_some_and(|ending| ending.eq_ignore_ascii_case("yaml") || ending.eq_ignore_ascii_case("yml"));
    let parse = if is_yaml { yaml::parse } else { python_json::parse };
    let whole = parse(&text::read(file).map_err(Failure::as_usage)?).map_err(|why| fault(why.into()))?;
    let mut value = &whole;
    for part in field.split('.') {
        let (fields, items): (&[_], &[_]) = match value {
            Datum::Fields(fields) => (fields, &[]),
            Datum::List(items) => (&[], items),
            _ => (&[], &[]),
        };
        let by_key = fields.iter().rfind(|(key, _)| key == part).map(|(_, value)| value);
        value = by_key.or_else(|| items.get(part.parse::<usize>().ok()?)).ok_or_else(|| {
            let nearest = text::nearest(part, fields.iter().map(|(key, _)| key.as_str()));
            let nearest = nearest.map(|it| format!("; the nearest to {part} is {it}")).unwrap_or_default();
            fault(format!("it has no field {field}{nearest}"))
        })?;
    }
    value
        .spelling()
        .filter(|text| !text.contains('\0'))
        .ok_or_else(|| fault(format!("{field} is not a number, a text or a truth value")))
}
