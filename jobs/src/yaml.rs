//! YAML, read so that each value keeps its spelling.
//!
//! The helper does not use this. It is in a library so that it can be fuzzed.

use std::collections::HashMap;

use gpudibs_policy::InvalidValue;
use saphyr_parser::{Event, Parser, ScalarStyle};

use crate::python_json::Datum;

/// Aliases can make a small file stand for an enormous one.
const MOST_VALUES: usize = 1_000_000;
const DEEPEST: usize = 128;

/// A list or a mapping whose end is yet to come.
struct Open {
    is_mapping: bool,
    anchor: usize,
    /// Of a mapping, each key and then its value.
    items: Vec<Datum>,
    /// How many values had been read when it began.
    counted_before: usize,
}

/// The first document.
pub fn parse(text: &str) -> Result<Datum, InvalidValue> {
    let (mut open, mut anchors, mut counted) =
        (Vec::<Open>::new(), HashMap::<usize, (Datum, usize)>::new(), 0);
    for event in Parser::new_from_str(text) {
        let (event, _) = event.map_err(|error| {
            format!("it is not YAML, from line {}: {}", error.marker().line(), error.info())
        })?;
        let (datum, anchor, size) = match event {
            Event::Scalar(text, ScalarStyle::Plain, anchor, _) if ["", "~", "null"].contains(&&*text) => {
                (Datum::Null, anchor, 1)
            }
            Event::Scalar(text, _, anchor, _) => {
                let size = 1 + text.len() / 64;
                (Datum::Text(text.into()), anchor, size)
            }
            Event::Alias(anchor) => {
                anchors.get(&anchor).map_or((Datum::Null, 0, 1), |(datum, size)| (datum.clone(), 0, *size))
            }
            Event::SequenceStart(..) | Event::MappingStart(..) if open.len() == DEEPEST => {
                return Err(format!("it is nested more than {DEEPEST} deep").into());
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push(Open {
                    is_mapping: matches!(event, Event::MappingStart(..)),
                    anchor,
                    items: Vec::new(),
                    counted_before: counted,
                });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { is_mapping, anchor, items, counted_before }) = open.pop() else { continue };
                let size = counted + 1 - std::mem::replace(&mut counted, counted_before);
                (if is_mapping { fields(items) } else { Datum::List(items) }, anchor, size)
            }
            _ => continue,
        };
        // What has an anchor is kept twice.
        counted += if anchor == 0 { size } else { 2 * size };
        if counted > MOST_VALUES {
            return Err(format!("it has more than {MOST_VALUES} values").into());
        } else if anchor != 0 {
            anchors.insert(anchor, (datum.clone(), size));
        }
        match open.last_mut() {
            Some(parent) => parent.items.push(datum),
            None => return Ok(datum),
        }
    }
    Ok(Datum::Null)
}

/// Of a key that is there twice, the last counts. So those that `<<` merges in go first.
fn fields(items: Vec<Datum>) -> Datum {
    let (mut merged, mut own, mut items) = (Vec::new(), Vec::new(), items.into_iter());
    while let (Some(key), Some(value)) = (items.next(), items.next()) {
        match (key.spelling().unwrap_or_default(), value) {
            (key, Datum::List(sources)) if key == "<<" => merged.extend(sources.into_iter().rev()),
            (key, source) if key == "<<" => merged.push(source),
            field => own.push(field),
        }
    }
    let merged = merged
        .into_iter()
        .flat_map(|source| if let Datum::Fields(fields) = source { fields } else { Vec::new() });
    Datum::Fields(merged.chain(own).collect())
}
