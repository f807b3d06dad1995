//! Lengths of time as people write them.

use std::time::Duration;

use gpudibs_policy::InvalidValue;

const UNITS: [(&str, u64); 6] =
    [("w", 604_800_000), ("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
/// Keeps every sum with a clock far from overflow.
const LONGEST: Duration = Duration::from_secs(3650 * 86_400);

/// Reads `90m`, `2h30m`, `1.5h`, `12:00:00` or `1-12:00:00`.
pub fn parse(text: &str) -> Result<Duration, InvalidValue> {
    let text = text.trim();
    if is_number(text) {
        return Err(format!("{text} is unclear: write {text}s, {text}m or {text}h").into());
    }
    if let Some((first, second)) = text.split_once(':').filter(|(a, b)| is_number(a) && is_number(b)) {
        return Err(format!("{text} is unclear: write {first}h{second}m or {first}m{second}s").into());
    }
    let millis = if text.contains(':') { clock(text) } else { with_units(text) };
    let millis = millis
        .ok_or_else(|| format!("`{text}` is not a length of time, such as 90m, 2h30m or 1-12:00:00"))?;
    match Duration::from_millis(millis.round() as u64) {
        duration if duration <= LONGEST => Ok(duration),
        _ => Err(format!("{text} is longer than ten years").into()),
    }
}

/// As [`parse`], for a limit, where zero would end things before they begin.
pub fn parse_positive(text: &str) -> Result<Duration, InvalidValue> {
    let duration = parse(text)?;
    if duration.is_zero() {
        return Err("the time must be longer than zero".into());
    }
    Ok(duration)
}

/// Rust's own parser would also take a sign.
fn is_number(part: &str) -> bool {
    !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())
}

fn clock(text: &str) -> Option<f64> {
    let (days, time) = text.split_once('-').unwrap_or(("0", text));
    let number = |part: &str| part.parse().ok().filter(|_| is_number(part));
    let parts: Vec<u32> = [days].into_iter().chain(time.split(':')).map(number).collect::<Option<_>>()?;
    let [days, hours, minutes @ 0..60, seconds @ 0..60] = parts[..] else {
        return None;
    };
    Some(
        (((f64::from(days) * 24.0 + f64::from(hours)) * 60.0 + f64::from(minutes)) * 60.0
            + f64::from(seconds))
            * 1000.0,
    )
}

fn with_units(mut rest: &str) -> Option<f64> {
    let mut millis = 0.0;
    loop {
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let after = after.trim_start();
        let (unit, after) =
            after.split_at(after.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(after.len()));
        let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit)?;
        millis += number.parse::<f64>().ok()? * *scale as f64;
        rest = after.trim_start();
        if rest.is_empty() {
            return Some(millis);
        }
    }
}

/// The two largest units, such as `2h30m` or `45s`.
pub fn format(duration: Duration) -> String {
    let millis = duration.as_millis() as u64;
    if (1..1000).contains(&millis) {
        return format!("{millis}ms");
    }
    let units = &UNITS[1..5];
    let first = units.iter().position(|(_, scale)| millis >= *scale).unwrap_or(units.len() - 1);
    let (name, scale) = units[first];
    match units.get(first + 1).map(|(next, next_scale)| (next, millis % scale / next_scale)) {
        Some((next, rest @ 1..)) => format!("{}{name}{rest}{next}", millis / scale),
        _ => format!("{}{name}", millis / scale),
    }
}

/// With every unit, for a time that is compared with a limit.
pub fn format_exactly(duration: Duration) -> String {
    let mut millis = duration.as_millis() as u64;
    let part = |(name, scale): &(&str, u64)| {
        let number = millis / scale;
        millis %= scale;
        (number > 0).then(|| format!("{number}{name}"))
    };
    Some(String::from_iter(UNITS[1..].iter().filter_map(part)))
        .filter(|text| !text.is_empty())
        .unwrap_or("0s".into())
}

/// As [`format()`], in whole seconds: for time that has passed.
pub fn format_elapsed(duration: Duration) -> String {
    format(Duration::from_secs(duration.as_secs()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_usual_spellings_are_read() {
        let cases = [
            ("90m", 5400),
            ("2h30m", 9000),
            (" 2h 30m ", 9000),
            ("1.5h", 5400),
            ("1-12:00:00", 129_600),
            ("48:00:01", 172_801),
            ("7d", 604_800),
        ];
        for (text, seconds) in cases {
            assert_eq!(parse(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        assert_eq!(parse("250ms"), Ok(Duration::from_millis(250)));
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        assert_eq!(parse("90").unwrap_err().to_string(), "90 is unclear: write 90s, 90m or 90h");
        assert_eq!(parse("12:00").unwrap_err().to_string(), "12:00 is unclear: write 12h00m or 12m00s");
        for text in ["", "h", "2h30", "-5m", "1-12:00", "1:99:00", "5 parsecs", "1M", "99999999999999999999d"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn what_is_shown_reads_back_within_its_precision(seconds in 0..10_000_000u64) {
            let read = parse(&format(Duration::from_secs(seconds))).unwrap().as_secs();
            prop_assert!(read <= seconds && seconds - read <= seconds / 24);
        }
    }
}
