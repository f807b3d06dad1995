//! What holds for each parser, whatever it is given. The fuzzer and `tests/reliability/parsers.rs` share this file.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use gpudibs_client::batch::job_lines;
use gpudibs_client::slurm_script::{Target, translate};
use gpudibs_jobs::placeholders::{Medium, Point, fill};
use gpudibs_jobs::python_json::{self, Datum};
use gpudibs_jobs::{TimeChange, Warning, shell_text, sweep_values, yaml};
use gpudibs_policy::{
    Card, Criteria, HostView, Needs, ProbeReport, Rules, Strategy, best_offer, best_possible_grade,
    parse_size, shortage,
};
use gpudibs_pool::{duration, hosts};
use gpudibs_process::frames::{frame, receive};
use gpudibs_protocol::synced::Watched;
use gpudibs_protocol::{Envelope, HostFault, StartOutcome};
use gpudibs_remote::probe::{self, xml};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Panics if a property is broken. Returns whether the parser accepted the input.
pub type Check = fn(&[u8]) -> bool;

/// Each has a file of that name in `fuzz/seeds`, with one acceptable input a line.
pub const TARGETS: [(&str, Check); 13] = [
    ("durations", durations),
    ("frames", frames),
    ("hosts", host_lists),
    ("job-lines", lines_of_jobs),
    ("limits", limits),
    ("placeholders", placeholders),
    ("probe-json", probe_json),
    ("probe-xml", probe_xml),
    ("python-json", python_json_files),
    ("sbatch", sbatch_lines),
    ("shell-text", shell_texts),
    ("sweep-values", sweep_lists),
    ("yaml", yaml_files),
];

fn durations(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Ok(length) = duration::parse(&text) else { return false };
    assert!(!text.contains('+'), "a length of time has no sign");
    assert!(length <= Duration::from_secs(3650 * 86_400));
    assert_eq!(duration::parse(&format!("{}ms", length.as_millis())), Ok(length));
    assert_eq!(length.subsec_nanos() % 1_000_000, 0, "records hold whole milliseconds");
    let shown = duration::parse(&duration::format(length)).expect("what is shown can be typed");
    assert!(shown <= length && length - shown <= (length / 24).max(Duration::from_secs(1)));
    true
}

/// The file of `--jobs-from`.
fn lines_of_jobs(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let line = serde_json::json!({"params": [["key", text]]}).to_string();
    let value = job_lines::read(&line, "").ok().map(|jobs| jobs[0].0[0].1.to_string());
    assert_eq!(value.as_deref(), Some(&*text).filter(|text| !text.contains('\0')), "a value stays as it is");

    let Ok(jobs) = job_lines::read(&text, "") else { return false };
    assert_eq!(jobs.len(), text.lines().filter(|line| !line.trim().is_empty()).count());
    for (point, _) in &jobs {
        assert_eq!(HashSet::<_>::from_iter(point.iter().map(|(key, _)| key)).len(), point.len());
    }
    true
}

/// What follows `#SBATCH`.
fn sbatch_lines(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input).replace('\n', "\n#SBATCH ");
    let read = |script: String| translate(&script, "", &Target::Hosts(&["a"]));
    let late = read(format!("true\n#SBATCH {text}")).expect("what follows a command is a comment");
    assert!(late.settings.is_empty() && !late.ignored.is_empty());

    let on_slurm = translate(&format!("#SBATCH {text}"), "", &Target::Slurm);
    let Ok(translation) = read(format!("#SBATCH {text}")) else { return false };
    assert_eq!(on_slurm.expect("Slurm takes what hosts do").indices, translation.indices);
    assert!(translation.indices.is_sorted_by(|a, b| a < b));
    assert_eq!(translation.terms.array.map_or(0, |array| array.count as usize), translation.indices.len());
    true
}

/// The values of `--signal`, of `update --time` and of `--mem`.
fn limits(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (warning, time, size) = (text.parse::<Warning>(), text.parse::<TimeChange>(), parse_size(&text));
    if let Ok(warning) = &warning {
        assert!(warning.signal().is_some() && !warning.lead().is_zero());
        assert_eq!(warning.to_string().parse().as_ref(), Ok(warning));
    }
    if let Ok(time) = time {
        assert_eq!(matches!(time, TimeChange::By(_)), text.trim().starts_with(['+', '-']));
        assert!(![TimeChange::To(0), TimeChange::By(0)].contains(&time));
    }
    if let Ok(mb) = size {
        assert_eq!(parse_size(&format!("{mb}M")), Ok(mb));
    }
    warning.is_ok() || time.is_ok() || size.is_ok()
}

fn frames(input: &[u8]) -> bool {
    let message = String::from_utf8_lossy(input).into_owned();
    if !input.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"@gpudibs ")) {
        let stream = [input, &frame(&message), input, &frame(&"last"), input].concat();
        let mut rest = &stream[..];
        for sent in [Some(&message[..]), Some("last"), None] {
            assert_eq!(receive::<String>(&mut rest).expect("chatter is skipped").as_deref(), sent);
        }
    }
    let whole = frame(&message);
    assert!(matches!(receive::<String>(&mut &whole[..input.len()]), Ok(None)), "a cut frame is no message");
    let line = [input, b"\n"].concat();
    is_passed_on::<Envelope>(&line)
        | is_passed_on::<Result<HostView, HostFault>>(&line)
        | is_passed_on::<Result<StartOutcome, HostFault>>(&line)
        | is_passed_on::<Result<Watched, HostFault>>(&line)
}

/// A message that was understood can be sent on, and means the same then.
fn is_passed_on<T: Serialize + DeserializeOwned>(mut stream: &[u8]) -> bool {
    let Ok(Some(message)) = receive::<T>(&mut stream) else { return false };
    let sent = frame(&message);
    let again = receive::<T>(&mut &sent[..]).expect("a frame is readable").expect("a frame is whole");
    assert_eq!(String::from_utf8_lossy(&frame(&again)), String::from_utf8_lossy(&sent));
    true
}

fn host_lists(input: &[u8]) -> bool {
    let (text, path) = (String::from_utf8_lossy(input), Path::new("hosts.txt"));
    if let Ok(names) = hosts::expand(&text) {
        assert!((1..=hosts::MOST_HOSTS).contains(&names.len()));
        assert!(names.iter().all(|name| hosts::check_name(name).is_ok()));
        // The first name is the pattern with each range cut down to its first number, as typed.
        let first = text.split('[').map(|part| match part.split_once(']') {
            Some((range, after)) => [range.split([',', '-']).next().unwrap_or(range).trim(), after].concat(),
            None => part.into(),
        });
        assert_eq!(names[0], first.collect::<String>());
    }
    let Ok(names) = hosts::parse_list(&text, path) else { return false };
    assert!(names.len() <= hosts::MOST_HOSTS);
    assert_eq!(names.iter().collect::<HashSet<_>>().len(), names.len());
    assert!(names.iter().all(|name| hosts::check_name(name).is_ok() && !name.contains('/')));
    assert_eq!(hosts::parse_list(&names.join("\n"), path).ok(), Some(names));
    true
}

/// The input is the value of `a`, a tab, and the template.
fn placeholders(input: &[u8]) -> bool {
    let Some(tab) = input.iter().position(|&byte| byte == b'\t') else { return false };
    let (value, template) = (String::from_utf8_lossy(&input[..tab]), &input[tab + 1..]);
    let filled = |template: &[u8], value: &str, medium| {
        let point: Point = vec![("a".into(), value.into()), ("ab".into(), "other".into())];
        fill(OsStr::from_bytes(template), &point, medium).ok().map(|text| text.as_bytes().to_vec())
    };

    let mut expected = Vec::new();
    let mut at = 0;
    while at < template.len() {
        let is_here = |mark: &str| template[at..].starts_with(mark.as_bytes());
        let known = [("{a}", &*value), ("{ab}", "other")].into_iter().find(|(mark, _)| is_here(mark));
        let (length, bytes) = match known.filter(|_| !template[..at].ends_with(b"$")) {
            Some((mark, value)) => (mark.len(), value.as_bytes()),
            None => (1, &template[at..=at]),
        };
        expected.extend(bytes);
        at += length;
    }
    assert_eq!(filled(template, &value, Medium::Text).as_ref(), Some(&expected));

    let pattern = filled(b"{a}", &value, Medium::Pattern).expect("a pattern takes any value");
    let pattern = glob::Pattern::new(&String::from_utf8_lossy(&pattern)).expect("it is still a pattern");
    assert!(pattern.matches(&value) && !pattern.matches(&format!("{value}x")));

    if let Some(words) = filled(b"{a} '{a}' \"{a}\"", &value, Medium::Shell) {
        assert_eq!(shlex::bytes::split(&words), Some(vec![value.as_bytes().to_vec(); 3]));
    }
    let Some(shell) = filled(template, &value, Medium::Shell) else { return false };
    let active = |text: &[u8]| -> Vec<u8> {
        let is_active = |byte: &u8| byte.is_ascii_control() || b" |&;()<>$`\\\"'*?[]#~!^{}".contains(byte);
        text.iter().copied().filter(is_active).collect()
    };
    assert_eq!(shell, expected);
    assert_eq!(Some(active(&shell)), filled(template, "x", Medium::Text).map(|plain| active(&plain)));
    true
}

fn python_json_files(input: &[u8]) -> bool {
    fn agrees(ours: &Datum, theirs: &serde_json::Value) -> bool {
        match ours {
            Datum::Null => theirs.is_null(),
            Datum::Truth(truth) => theirs == truth,
            Datum::Number(_) => theirs.is_number() && ours.number().is_some(),
            Datum::Text(text) => theirs == text,
            Datum::List(items) => theirs.as_array().is_some_and(|list| {
                list.len() == items.len() && items.iter().zip(list).all(|(a, b)| agrees(a, b))
            }),
            Datum::Fields(fields) => {
                fields.iter().all(|(key, datum)| theirs.get(key).is_some_and(|value| agrees(datum, value)))
            }
        }
    }
    let text = String::from_utf8_lossy(input);
    let read = python_json::parse(&text);
    if let Ok(strict) = serde_json::from_str(&text) {
        assert!(read.as_ref().is_ok_and(|read| agrees(read, &strict)), "plain JSON is read as it is");
    }
    read.is_ok()
}

fn shell_texts(input: &[u8]) -> bool {
    let commands = shell_text::commands(input);
    let spans = Vec::from_iter(commands.iter().flatten().map(|word| word.span.clone()));
    assert!(spans.iter().all(|span| span.start < span.end && span.end <= input.len()));
    assert!(spans.windows(2).all(|pair| pair[0].end <= pair[1].start));
    for words in &commands {
        assert!(shell_text::positions_in(words).iter().all(|&at| at < words.len()));
    }
    let quoted = shell_text::commands(&gpudibs_pool::text::quote(OsStr::from_bytes(input)));
    assert_eq!(Vec::from_iter(quoted.iter().flatten().map(|word| word.value.as_bytes())), [input]);
    !commands.is_empty()
}

fn sweep_lists(input: &[u8]) -> bool {
    const MOST: usize = 200;
    let text = String::from_utf8_lossy(input).into_owned();
    if !text.is_empty() {
        assert_eq!(sweep_values::parse(&sweep_values::escape(&text), MOST), Ok(vec![text.clone()]));
    }
    let Ok(values) = sweep_values::parse(&text, MOST) else { return false };
    assert!((1..=MOST).contains(&values.len()));
    if !text.contains([',', '\\']) && values != [&text[..]] {
        let (first, rest) = text.split_once("..").expect("only a range is not kept as typed");
        let (last, step) = rest.split_once("..").unwrap_or((rest, "1"));
        let (last, step): (i128, i128) = (last.parse().expect("a number"), step.parse().expect("a number"));
        let numbers: Vec<i128> = values.iter().map(|value| value.parse().expect("a number")).collect();
        assert!(numbers.windows(2).all(|pair| pair[0] + step == pair[1]));
        assert_eq!(first.parse().ok(), numbers.first().copied());
        assert!(numbers.last().is_some_and(|&end| end <= last && last.abs_diff(end) < step.unsigned_abs()));
        if numbers[0] != 0 && !first.starts_with('+') {
            assert_eq!(values[0], first, "a range keeps its width");
        }
    }
    true
}

fn probe_json(input: &[u8]) -> bool {
    let Ok(report) = probe::parse(input) else { return false };
    assert!(report.gpus.windows(2).all(|pair| pair[0].index < pair[1].index));
    let uuids: HashSet<&str> = report.gpus.iter().map(|gpu| gpu.uuid.as_str()).collect();
    assert!(uuids.len() == report.gpus.len() && uuids.iter().all(|uuid| !uuid.contains('/')));
    assert_eq!(reread(&report).as_ref(), Ok(&report));
    choose_from(&report);
    true
}

fn probe_xml(input: &[u8]) -> bool {
    let Ok(readings) = xml::parse(input) else { return false };
    let report = readings.into_report();
    assert!((0..).zip(&report.gpus).all(|(index, gpu)| gpu.index == index));
    assert!(report.gpus.iter().all(|gpu| gpu.memory_free_mb <= Some(u32::MAX.into())), "a wild figure");
    match reread(&report) {
        Ok(again) => assert_eq!(again, report),
        Err(why) => assert!(why.contains("uuid") || why.contains("more than"), "{why}"),
    }
    choose_from(&report);
    true
}

/// As on its way from the built-in probe to the helper.
fn reread(report: &ProbeReport) -> Result<ProbeReport, String> {
    probe::parse(&serde_json::to_vec(report).expect("a report is plain data"))
        .map_err(|error| error.to_string())
}

/// However odd the figures, the choice, the hope and the explanation agree with each other.
fn choose_from(report: &ProbeReport) {
    let cards = report.gpus.iter().map(|gpu| Card { gpu: gpu.clone(), ..Card::default() }).collect();
    let (view, rules) =
        (HostView { cards, free_cores: 1, ..HostView::default() }, Rules::default().for_cards(&report.gpus));
    for (gpus, allow_proc, strategy) in [
        (1, false, Strategy::Capacity),
        (1, true, Strategy::Fit),
        (2, false, Strategy::Pack),
        (2, true, Strategy::Spread),
    ] {
        let needs = Needs { gpus, allow_proc, strategy: Some(strategy), ..Needs::default() };
        let criteria = Criteria::new(&needs, &rules);
        let free: Vec<_> = view
            .cards
            .iter()
            .filter(|card| card.obstacle(criteria).is_none())
            .map(|card| &card.gpu)
            .collect();
        for gpu in &free {
            assert!(gpu.fault.is_none() && !gpu.mig && gpu.memory_free_mb >= Some(criteria.min_free_mb()));
            assert!(allow_proc || gpu.processes.is_empty(), "a card with a process on it is free");
        }
        let told = shortage(&view, criteria);
        assert!(view.cards.is_empty() || told.starts_with(&format!("{} of ", free.len())), "{told}");
        let offer = best_offer(&view, criteria);
        assert_eq!(offer.is_some(), free.len() >= gpus as usize);
        if let Some(offer) = offer {
            assert!(offer.gpus.len() == gpus as usize && offer.gpus.iter().all(|gpu| free.contains(&gpu)));
            assert!(view.could_ever_fit(criteria));
            assert!(
                best_possible_grade(&view, criteria).is_some_and(|hope| hope <= offer.grade),
                "beyond hope"
            );
        }
    }
}

fn yaml_files(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    // Any printable text reads back as itself from between single quotes.
    if text.bytes().all(|byte| byte.is_ascii_graphic()) {
        let quoted = format!("key: '{}'", text.replace('\'', "''"));
        assert_eq!(
            yaml::parse(&quoted),
            Ok(Datum::Fields(vec![("key".into(), Datum::Text(text.to_string()))]))
        );
    }
    yaml::parse(&text.replace("\\n", "\n")).is_ok()
}
