//! The pool as a grid: a row for each host, and a cell for each GPU.

use std::collections::BTreeSet;

use gpudibs_client::backend::{GpuReport, GpuState, HostReport};
use gpudibs_policy::count;
use gpudibs_pool::duration::format_elapsed;
use gpudibs_pool::{hosts, text};
use textwrap::core::Word;
use textwrap::wrap_algorithms::wrap_first_fit;
use unicode_width::UnicodeWidthStr;

use super::gpus::short_size;
use super::table::{Cell, Table, cell, styled};
use crate::output::{BAD, FAINT};
use crate::render::gpus::{load_of, mark_of, style_of_gpu, word_for};

/// With the gap after it.
const CELL: usize = 11;
/// What the host's own figures take, and the least that is left for its users.
const FIGURES: usize = 14;
const USERS: usize = 13;
const AGE: usize = 7;

/// A host with more cards than fit the width goes on in further rows.
pub fn draw(hosts: &[HostReport], width: usize, with_age: bool) -> Table {
    let names = hosts.iter().map(|host| host.host.len()).max().unwrap_or(0).max("  12-15".len()) + 2;
    let room = width.saturating_sub(names + FIGURES + if with_age { AGE } else { 0 });
    let most = hosts.iter().map(|host| host.gpus.len()).max().unwrap_or(0).max(1);
    let fits = |columns: &usize| columns * CELL + USERS <= room + if with_age { AGE } else { 0 };
    let columns =
        [most, 16, 8, 4].into_iter().filter(|&columns| columns <= most).find(fits).unwrap_or(most.min(2));

    let titles = (0..columns).map(|index| format!("{:>9}", format!("GPU {index}")));
    let after = [" CPU", " RAM"].into_iter().chain(with_age.then_some("AGE")).chain(["USERS"]);
    let header: Vec<String> =
        ["HOST".into()].into_iter().chain(titles).chain(after.map(Into::into)).collect();
    let mut table = Table::default();
    table.row(header.iter().map(|title| styled(FAINT, title)));
    for host in hosts {
        let name = || if host.enabled { cell(&host.host) } else { styled(FAINT, &host.host) };
        if host.gpus.is_empty() {
            let why = host.error.as_deref().unwrap_or("has no GPU");
            let why = if host.enabled { why.into() } else { format!("disabled; {why}") };
            table.row([name(), styled(BAD, text::clipped(&why, width.saturating_sub(names).max(40)))]);
            continue;
        }
        let note = (!host.enabled)
            .then(|| host.note.as_ref().map_or("disabled".into(), |note| format!("disabled: {note}")));
        let words = note.iter().flat_map(|note| note.split(' ').map(Into::into)).chain(host.users());
        let mut users = wrap(words, room.saturating_sub(columns * CELL).max(USERS - AGE)).into_iter();
        // The slices of a card have rows of their own, which say which they are.
        let is_sliced = host.gpus.iter().any(|report| report.gpu.slice.is_some());
        let kin = host
            .gpus
            .chunk_by(|a, b| a.gpu.slice.and(Some(a.gpu.index)) == b.gpu.slice.and(Some(b.gpu.index)));
        let mut rows =
            is_sliced.then_some(&[][..]).into_iter().chain(kin.flat_map(|gpus| gpus.chunks(columns)));
        for number in 0.. {
            let (gpus, users) = (rows.next().unwrap_or_default(), users.next());
            let label = match gpus {
                _ if number == 0 => name(),
                [] if users.is_none() => break,
                [] => cell(""),
                [only] => styled(FAINT, format!("  {}", only.gpu.label())),
                [first, .., last] => styled(FAINT, format!("  {}-{}", first.gpu.label(), last.gpu.label())),
            };
            let cells = (0..columns).map(|at| gpus.get(at).map_or(cell(""), draw_card));
            let figures =
                figures(host, with_age).map(|figure| cell(if number == 0 { figure } else { String::new() }));
            table.row(
                [label].into_iter().chain(cells).chain(figures).chain([cell(users.unwrap_or_default())]),
            );
        }
    }
    table
}

/// A free card shows what can be had, and any other what is in use.
fn draw_card(report: &GpuReport) -> Cell {
    let (gpu, mark) = (&report.gpu, mark_of(report.state).map_or(String::new(), |(mark, _)| mark.into()));
    let text = word_for(report)
        .unwrap_or_else(|| format!("{mark}{} {:>3}", load_of(report), short_size(gpu.memory_used_mb)));
    styled(style_of_gpu(report.state), format!("{text:>9}"))
}

fn figures(host: &HostReport, with_age: bool) -> impl Iterator<Item = String> {
    let percent = |share: Option<f64>| {
        share.map_or("   ?".into(), |share| format!("{:>3.0}%", (share * 100.0).min(999.0)))
    };
    let cpu = host.machine.map(|machine| machine.cpu_load / machine.cores.max(1) as f64);
    let memory =
        host.machine.map(|machine| machine.memory_used_mb as f64 / machine.memory_total_mb.max(1) as f64);
    let age = host.probed_at.filter(|_| with_age).map(|at| format_elapsed(at.age()));
    [percent(cpu), percent(memory)].into_iter().chain(age)
}

/// What the marks mean, each fault, and the hosts by how much of them is free.
pub fn summary(hosts: &[HostReport], width: usize) -> Table {
    let mut table = Table::default();
    let gpus = || hosts.iter().flat_map(|host| host.gpus.iter().map(move |gpu| (host, gpu)));
    let marks: BTreeSet<_> = gpus().filter_map(|(_, gpu)| mark_of(gpu.state)).collect();
    let legend = marks.iter().map(|(mark, meaning)| format!("{mark} {meaning}  "));
    wrap(legend, width).iter().for_each(|line| table.row([styled(FAINT, line.trim_end())]));
    for (host, GpuReport { gpu, reason, .. }) in gpus().filter(|(_, gpu)| gpu.state == GpuState::Fault) {
        let line = format!("{}, GPU {}: {}", host.host, gpu.label(), reason.as_deref().unwrap_or_default());
        table.row([styled(BAD, text::clipped(&line, width))]);
    }
    for rest in gpus().filter_map(|(_, gpu)| gpu.rest.as_ref()) {
        let line = format!("{}, GPU {}: {}", rest.host, rest.gpu_index, rest.describe());
        textwrap::wrap(&line, width).iter().for_each(|line| table.row([styled(BAD, line.as_ref())]));
        table.row([cell(format!("to end that: {}", rest.command_to_end()))]);
    }
    const GROUPS: [&str; 5] = ["wholly free", "half or more free", "some free", "full", "not available"];
    let group = |host: &HostReport| {
        let cards = host.gpus.iter().filter(|gpu| gpu.state != GpuState::Off).count();
        match host.free() {
            _ if cards == 0 || !host.enabled => 4,
            0 => 3,
            free if free == cards => 0,
            free => 1 + usize::from(free * 2 < cards),
        }
    };
    for (at, title) in GROUPS.iter().enumerate() {
        let names = hosts::fold(hosts.iter().filter(|host| group(host) == at).map(|host| host.host.as_str()));
        for (number, line) in wrap(names, width.saturating_sub(GROUPS[1].len() + 2)).iter().enumerate() {
            table.row([styled(FAINT, if number == 0 { title } else { "" }), cell(line)]);
        }
    }
    table
}

/// `3 of 8 GPUs free`
pub fn total(hosts: &[HostReport]) -> String {
    let sum = |part: fn(&HostReport) -> usize| hosts.iter().map(part).sum::<usize>();
    let caveat = match sum(|host| host.error.is_some().into()) {
        0 => String::new(),
        unknown => format!(", not counting {} that could not be probed", count(unknown, "host")),
    };
    let to_be_had = match sum(HostReport::preemptible) {
        0 => String::new(),
        cards => format!(", and {cards} to be had from pre-emptible jobs"),
    };
    format!(
        "{} of {} free{to_be_had}{caveat}",
        sum(HostReport::free),
        count(sum(|host| host.gpus.len()), "GPU")
    )
}

/// Lines break only between the words, or around the cards of a word such as `ana(0,2,4)` that fits no line.
fn wrap(words: impl IntoIterator<Item = String>, width: usize) -> Vec<String> {
    let pieces = |word: String| match word.width() > width {
        true => word
            .replacen('(', " (", 1)
            .split_inclusive([' ', ','])
            .map(|piece| text::clipped(piece.trim_end(), width))
            .collect(),
        false => vec![word],
    };
    let pieces = Vec::from_iter(
        words
            .into_iter()
            .flat_map(pieces)
            .map(|piece| if piece.ends_with(',') { piece } else { piece + " " }),
    );
    let fragments = Vec::from_iter(pieces.iter().map(|piece| Word::from(piece)));
    let lines = wrap_first_fit(&fragments, &[width as f64]).into_iter().filter(|line| !line.is_empty());
    lines
        .map(|line| {
            String::from_iter(line.iter().flat_map(|word| [word.word, word.whitespace])).trim_end().into()
        })
        .collect()
}
