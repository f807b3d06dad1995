//! Noticing a sweep that cannot be what its user meant.

use gpudibs_jobs::placeholders::Point;
use gpudibs_pool::variables;

use crate::request::Options;
use crate::sweep;

pub fn warnings(options: &Options, points: &[Point]) -> Vec<String> {
    let (Some(first), Some(last)) = (points.first().filter(|point| !point.is_empty()), points.last()) else {
        return Vec::new();
    };
    let texts =
        Vec::from_iter(options.clone().templates(false).map(|(text, _)| text.to_string_lossy().into_owned()));
    let fills_in =
        |text: &str, key: &str| text.contains(&format!("{{{key}}}")) || text.contains(&format!("{{{key}."));
    let mut warnings = Vec::new();
    for ((key, value), (_, last_value)) in first.iter().zip(last) {
        let variable = variables::parameter(key);
        if !texts.iter().any(|text| fills_in(text, key) || text.contains(&variable)) {
            warnings.push(format!(
                "the key {key} is used neither as {{{key}}} nor as ${variable}; unless the program reads that variable, its values make no difference"
            ));
        }
        let is_range = value
            .split_once('-')
            .is_some_and(|ends| [ends.0, ends.1].iter().all(|end| end.parse::<u32>().is_ok()));
        let is_bracketed = value.starts_with(['[', '(', '{']) && !value.ends_with([']', ')', '}']);
        if (is_range && value == last_value) || is_bracketed {
            warnings.push(format!("{key} has the value `{value}`; a list is written A,B,C and a range 1..5"));
        }
    }
    for word in texts.iter().flat_map(|text| text.split([' ', '='])) {
        let key = word
            .strip_prefix('{')
            .and_then(|rest| rest.strip_suffix('}'))
            .filter(|key| sweep::check_key(key).is_ok());
        let is_unknown = key.is_some() && !first.iter().any(|(key, _)| fills_in(word, key));
        warnings
            .extend(is_unknown.then(|| format!("{word} is no key of the sweep, and is passed on as it is")));
    }

    warnings
}
