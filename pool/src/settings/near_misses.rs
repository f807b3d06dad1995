//! Misspelt keys that were meant to keep jobs off a host or a card. Such a host takes no job until they are mended.
//! Any other unknown key only gets a warning, since a later release may have written it.

use toml::{Table, Value};

use crate::hosts::{self, Host};

const FORBIDDING: [&str; 2] = ["enabled", "exclude_gpus"];
/// Other words that people write for those keys, which differ by more than two letters.
const SYNONYMS: [&str; 8] = [
    "disable",
    "disabled",
    "exclude",
    "excluded",
    "exclude_gpu_ids",
    "exclude_cards",
    "exclude_devices",
    "gpus_exclude",
];

pub fn disable_hosts(pool_toml: &str, all: &mut [Host]) {
    let Ok(file) = pool_toml.parse::<Table>() else { return };
    // Outside any host's table, it may have been meant for each of them.
    disable(all, &file, is_near, |_| true);
    for (title, value) in
        file.iter().filter(|(title, _)| strsim::damerau_levenshtein(&title.to_lowercase(), "hosts") <= 1)
    {
        let tables = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        for table in tables.iter().filter_map(Value::as_table) {
            let names = table
                .get("name")
                .and_then(|name| hosts::expand(name.as_str()?.trim()).ok())
                .unwrap_or_default();
            let is_unread = |key: &str| is_near(key) && (title != "hosts" || !FORBIDDING.contains(&key));
            disable(all, table, is_unread, |host| names.contains(&host.name));
        }
    }
}

fn is_near(key: &str) -> bool {
    let key = key.to_lowercase().replace('-', "_");
    SYNONYMS.contains(&key.as_str())
        || FORBIDDING.iter().any(|known| strsim::damerau_levenshtein(&key, known) <= 2)
}

fn disable(
    all: &mut [Host],
    table: &Table,
    is_unread: impl Fn(&str) -> bool,
    is_meant: impl Fn(&Host) -> bool,
) {
    let keys = Vec::from_iter(table.keys().filter(|key| is_unread(key)).map(|key| format!("`{key}`")));
    for host in all.iter_mut().filter(|host| !keys.is_empty() && is_meant(host)) {
        host.enabled = false;
        host.note = Some(format!(
            "pool.toml has {}; under [[hosts]], the keys are `enabled` and `exclude_gpus`",
            keys.join(" and ")
        ));
    }
}
