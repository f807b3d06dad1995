//! The JSON Schemas of the files that hold options, made from the table of options.

use schemars::{Schema, json_schema};
use serde_json::{Map, Value, json};

use super::settings::{BATCH_KEYS, key_of, refusal_as_default};
use crate::request::{OPTIONS, Setter};

pub fn of_job_file() -> Schema {
    let mut top = keys(|option| BATCH_KEYS.contains(&option));
    let mut job = table(keys(|option| !BATCH_KEYS.contains(&option)));
    job["required"] = json!(["name"]);
    top.extend([
        ("defaults".into(), table(keys(|_| true))),
        ("jobs".into(), json!({"type": "array", "items": job})),
    ]);
    file(top)
}

/// Of `gpudibs.toml`, or with `has_pool` of the user's `config.toml`.
pub fn of_defaults(has_pool: bool) -> Schema {
    let mut top = keys(|option| refusal_as_default(option).is_none());
    let defaults = table(top.clone());
    top.insert("profiles".into(), json!({"type": "object", "additionalProperties": defaults}));
    top.insert("defaults".into(), defaults);
    top.extend(has_pool.then(|| ("pool".into(), json!({"type": "string"}))));
    file(top)
}

fn file(mut keys: Map<String, Value>) -> Schema {
    keys.insert("version".into(), json!({"const": 1}));
    json_schema!({"type": "object", "properties": keys, "additionalProperties": false})
}

fn table(keys: Map<String, Value>) -> Value {
    json!({"type": "object", "properties": keys, "additionalProperties": false})
}

fn keys(is_wanted: impl Fn(&str) -> bool) -> Map<String, Value> {
    let entries = |(option, setter): &(&str, Setter)| {
        let kinds = match (setter, *option) {
            (Setter::Flag(_), _) => json!("boolean"),
            (_, "env" | "each" | "sweep") => json!(["object", "array", "string", "boolean"]),
            (Setter::Many(_), _) | (_, "cmd") => json!(["array", "string", "number", "boolean"]),
            (Setter::One(_), _) => json!(["string", "number", "boolean"]),
        };
        [key_of(option), option.replace('-', "_")].map(|key| (key, json!({"type": kinds})))
    };
    OPTIONS.iter().filter(|(option, _)| is_wanted(option)).flat_map(entries).collect()
}
