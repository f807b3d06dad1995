//! The files that a script's `--output` and `--error` name. They get a copy of the job's logs.

use gpudibs_jobs::{SlurmScript, Spec};

pub struct OutputFiles {
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    /// Those of the two that are emptied first.
    pub to_empty: Vec<String>,
}

impl OutputFiles {
    /// `variable` gives the value of one of Slurm's variables, as the script has it.
    pub fn of(spec: &Spec, script: &SlurmScript, variable: impl Fn(&str) -> Option<String>) -> OutputFiles {
        let patterns = [script.output.as_deref(), script.error.as_deref().or(script.output.as_deref())];
        // A later attempt must not wipe out an earlier one's output, nor a job of a sweep that of the others.
        let is_fresh = |pattern: &&str| {
            let fill_with =
                |letters: &str| fill(pattern, |letter| letters.contains(letter).then(String::new));
            let is_its_own = spec.params.is_empty() || fill_with("jJa") != fill_with("");
            spec.attempt == 1 && !script.appends && is_its_own
        };
        let value = |letter| match letter {
            'j' | 'J' => variable("SLURM_JOB_ID"),
            'A' => variable("SLURM_ARRAY_JOB_ID").or_else(|| variable("SLURM_JOB_ID")),
            'a' => variable("SLURM_ARRAY_TASK_ID").or(Some("4294967294".into())),
            'x' => Some(spec.job_name.clone()),
            'u' => Some(spec.user.clone()),
            'N' => variable("SLURMD_NODENAME"),
            'n' | 't' => Some("0".into()),
            's' => Some("batch".into()),
            _ => None,
        };
        let [stdout, stderr] = patterns.map(|pattern| Some(fill(pattern?, value)));
        let to_empty =
            patterns.into_iter().flatten().filter(is_fresh).map(|pattern| fill(pattern, value)).collect();
        OutputFiles { stdout, stderr, to_empty }
    }
}

/// Fills in `%j` and its kin. Digits after the `%` pad a number with zeros.
fn fill(pattern: &str, value: impl Fn(char) -> Option<String>) -> String {
    let (mut filled, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        let mut letters = after.trim_start_matches(|c: char| c.is_ascii_digit()).chars();
        let width = after[..after.len() - letters.as_str().len()].parse().unwrap_or(0).min(10);
        filled += before;
        match letters.next().and_then(|letter| if letter == '%' { Some("%".into()) } else { value(letter) }) {
            Some(text) => {
                let width = if text.parse::<u64>().is_ok() { width } else { 0 };
                (filled, rest) = (format!("{filled}{text:0>width$}"), letters.as_str());
            }
            None => (filled, rest) = (filled + "%", after),
        }
    }
    filled + rest
}

#[cfg(test)]
mod tests {
    #[test]
    fn placeholders_are_filled_and_padded_and_others_stay() {
        let value = |letter| [('a', "7"), ('x', "%a")].iter().find(|it| it.0 == letter).map(|it| it.1.into());
        assert_eq!(super::fill("%3x-%3a_%a%%a%q%", value), "%a-007_7%a%q%");
    }
}
