//! The values of a sweep's key, as in `0.1,0.01` or `1..5`.
//!
//! Only the launcher uses this. It is in a library so that it can be fuzzed.

/// A wider number starts no range, since each value would be padded to match it.
const WIDEST: usize = 64;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("a sweep has no values")]
    Empty,
    #[error("the range {0} runs backwards")]
    Backwards(String),
    #[error("a sweep has too many values")]
    TooMany,
}

/// Values stay as typed. An escaped dot keeps one from being read as a range.
pub fn parse(list: &str, most: usize) -> Result<Vec<String>, Fault> {
    if list.is_empty() {
        return Err(Fault::Empty);
    }
    let (mut values, mut value, mut is_literal) = (Vec::new(), String::new(), false);
    let mut chars = list.chars().map(Some).chain([None]).peekable();
    while let Some(next) = chars.next() {
        match (next, chars.peek()) {
            (Some('\\'), Some(&Some(escaped @ (',' | '\\' | '.')))) => {
                value.push(escaped);
                is_literal = true;
                chars.next();
            }
            (Some(',') | None, _) => {
                let (value, is_literal) = (std::mem::take(&mut value), std::mem::take(&mut is_literal));
                values.extend(
                    if is_literal { None } else { range(&value, most)? }.unwrap_or_else(|| vec![value]),
                );
                if values.len() > most {
                    return Err(Fault::TooMany);
                }
            }
            (Some(c), _) => value.push(c),
        }
    }
    Ok(values)
}

/// The inverse of [`parse`], for one value.
pub fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace(',', r"\,").replace("..", r"\.\.")
}

/// `1..5`, with both ends. `01..10` keeps its width.
fn range(text: &str, most: usize) -> Result<Option<Vec<String>>, Fault> {
    let ends = text
        .split_once("..")
        .filter(|(first, _)| first.len() <= WIDEST)
        .and_then(|(first, last)| Some((first, first.parse::<i128>().ok()?, last.parse::<i128>().ok()?)));
    let Some((first, low, high)) = ends else { return Ok(None) };
    if low > high {
        return Err(Fault::Backwards(text.into()));
    }
    if high.abs_diff(low) >= most as u128 {
        return Err(Fault::TooMany);
    }
    let width = if first.trim_start_matches('-').starts_with('0') { first.len() } else { 0 };
    Ok(Some((low..=high).map(|number| format!("{number:0width$}")).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(list: &str) -> Result<Vec<String>, Fault> {
        parse(list, 100)
    }

    #[test]
    fn values_stay_as_typed_and_ranges_include_both_ends() {
        assert_eq!(
            values(r"0.10,1e-3, x,a\,b,C:\dir,").unwrap(),
            ["0.10", "1e-3", " x", "a,b", r"C:\dir", ""]
        );
        assert_eq!(
            values(r"-1..1,08..10,../x,1\.\.2").unwrap(),
            ["-1", "0", "1", "08", "09", "10", "../x", "1..2"]
        );
        for wrong in ["", "5..1", "1..999999999999"] {
            assert!(values(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn an_escaped_value_reads_back_as_itself() {
        for value in [r"a,b\", "1..3", r"\,", "...", r"\."] {
            assert_eq!(values(&escape(value)).unwrap(), [value]);
        }
    }
}
