//! The values of a sweep's key, as in `0.1,0.01` or `1..5`.
//!
//! The helper does not use this. It is in a library so that it can be fuzzed.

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
    #[error(
        "`{0}` is no range: write whole numbers, as in 1..5 or with a step 0..100..10, or list the values, as in 0.1,0.2"
    )]
    NoRange(String),
    #[error(
        "`{0}` is Python: write a range with both of its ends, as in 1..3 or with a step 0..100..10, or list the values, as in 0.1,0.2"
    )]
    Python(String),
    #[error("a bracket is not closed in `{0}`; put a \\ before one that stands alone")]
    Unclosed(String),
}

/// Values stay as typed. A comma inside brackets does not split, and an escaped dot keeps a value from being a range.
pub fn parse(list: &str, most: usize) -> Result<Vec<String>, Fault> {
    if list.is_empty() {
        return Err(Fault::Empty);
    }
    let (mut values, mut value, mut is_literal) = (Vec::new(), String::new(), false);
    let mut depth = 0u32;
    let mut chars = list.chars().map(Some).chain([None]).peekable();
    while let Some(next) = chars.next() {
        match (next, chars.peek()) {
            (Some('\\'), Some(&Some(escaped @ (',' | '\\' | '.' | '[' | '(' | '{')))) => {
                value.push(escaped);
                is_literal = true;
                chars.next();
            }
            (None, _) if depth > 0 => return Err(Fault::Unclosed(value)),
            (Some(',') | None, _) if depth == 0 => {
                let (value, is_literal) = (std::mem::take(&mut value), std::mem::take(&mut is_literal));
                values.extend(
                    if is_literal { None } else { range(&value, most)? }.unwrap_or_else(|| vec![value]),
                );
                if values.len() > most {
                    return Err(Fault::TooMany);
                }
            }
            (c, _) => {
                depth = match c {
                    Some('[' | '(' | '{') => depth + 1,
                    Some(']' | ')' | '}') => depth.saturating_sub(1),
                    _ => depth,
                };
                value.extend(c);
            }
        }
    }
    Ok(values)
}

/// The inverse of [`parse`], for one value.
pub fn escape(value: &str) -> String {
    value
        .replace('\\', r"\\")
        .replace(',', r"\,")
        .replace("..", r"\.\.")
        .replace('[', r"\[")
        .replace('(', r"\(")
        .replace('{', r"\{")
}

/// `1..5`, with both ends, or `0..100..10` with a step. `01..10` keeps its width.
fn range(text: &str, most: usize) -> Result<Option<Vec<String>>, Fault> {
    let call = text
        .trim()
        .split_once('(')
        .map(|(name, _)| name.trim_start_matches("np.").trim_start_matches("numpy."));
    if call.is_some_and(|name| ["range", "arange", "linspace", "logspace"].contains(&name)) {
        return Err(Fault::Python(text.into()));
    }
    let parts = Vec::from_iter(text.split(".."));
    let is_number = |part: &&str| {
        part.len() <= WIDEST && part.parse::<f64>().is_ok() && part.contains(|c: char| c.is_ascii_digit())
    };
    if parts.len() < 2 || !parts.iter().all(is_number) {
        return Ok(None);
    }
    let (low, high, step) =
        match parts.iter().map(|part| part.parse::<i128>().ok()).collect::<Option<Vec<_>>>().as_deref() {
            Some(&[low, high]) => (low, high, 1),
            Some(&[low, high, step]) if step > 0 => (low, high, step),
            _ => return Err(Fault::NoRange(text.into())),
        };
    if low > high {
        return Err(Fault::Backwards(text.into()));
    }
    if high.abs_diff(low) / step.unsigned_abs() >= most as u128 {
        return Err(Fault::TooMany);
    }
    let width = if parts[0].trim_start_matches('-').starts_with('0') { parts[0].len() } else { 0 };
    let numbers = std::iter::successors(Some(low), |number| number.checked_add(step))
        .take_while(|&number| number <= high);
    Ok(Some(numbers.map(|number| format!("{number:0width$}")).collect()))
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
        assert_eq!(values("[1,2],(3,{4,5}),0..25..10").unwrap(), ["[1,2]", "(3,{4,5})", "0", "10", "20"]);
        for wrong in ["", "5..1", "1..999999999999", "0.1..0.5", "1..5..0", "range(1,4)", "[1,2"] {
            assert!(values(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn an_escaped_value_reads_back_as_itself() {
        for value in [r"a,b\", "1..3", r"\,", "[a", "range(1)", "...", r"\."] {
            assert_eq!(values(&escape(value)).unwrap(), [value]);
        }
    }
}
