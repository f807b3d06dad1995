//! The host aliases in an ssh config, for `init`.

use std::path::Path;

use gpudibs_pool::{Error, Result, hosts, text};

use crate::paths::{expand_home, in_home};

/// As in ssh itself.
const DEEPEST_INCLUDE: u32 = 16;

/// Every plain alias, in order. Patterns are left out, and so are code hosts, whose user is `git`.
pub fn read(path: &Path) -> Result<Vec<String>> {
    let mut aliases = Vec::new();
    collect(path, 0, &mut aliases)?;
    Ok(aliases)
}

fn collect(path: &Path, depth: u32, aliases: &mut Vec<String>) -> Result<()> {
    let mut block = Vec::new();
    for (number, line) in (1..).zip(text::read(path)?.lines()) {
        let (keyword, rest) =
            line.trim().split_once(|c: char| c.is_whitespace() || c == '=').unwrap_or_default();
        let words = shlex::split(rest.trim_start().trim_start_matches('=')).unwrap_or_default();
        match keyword.to_lowercase().as_str() {
            "host" => {
                block = words.into_iter().filter(|word| hosts::check_name(word).is_ok()).collect();
                aliases.extend(block.clone());
            }
            "match" => block.clear(),
            "user" if words == ["git"] => aliases.retain(|alias| !block.contains(alias)),
            "include" if depth == DEEPEST_INCLUDE => {
                return Err(Error::Settings {
                    path: path.into(),
                    line: Some(number),
                    why: "its includes go round in a circle".into(),
                });
            }
            "include" => {
                for word in words {
                    let pattern = in_home(".ssh").unwrap_or_default().join(expand_home(Path::new(&word)));
                    for included in glob::glob(&pattern.to_string_lossy())
                        .into_iter()
                        .flatten()
                        .flatten()
                        .filter(|path| path.is_file())
                    {
                        collect(&included, depth + 1, aliases)?;
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}
