//! Three panes: the GPUs, the jobs, and the selected job's log.

use anstyle::AnsiColor;
use gpudibs_client::backend::{GpuReport, GpuUpdate};
use gpudibs_jobs::Status;
use gpudibs_policy::count;
use gpudibs_pool::{Timestamp, text};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, HighlightSpacing, Paragraph, Row, Table, TableState};
use unicode_truncate::{Alignment, UnicodeTruncateStr};
use unicode_width::UnicodeWidthStr;

use super::state::{HostPane, Mode, Screen};
use crate::output::FAINT;
use crate::render::gpus::{load_of, mark_of, short_size, style_of_gpu, word_for};
use crate::render::nodes;
use crate::render::table::Cell;

const BARS: [char; 11] = ['▁', '▂', '▂', '▃', '▃', '▄', '▅', '▆', '▆', '▇', '█'];
const UNKNOWN: char = '·';
const NARROWEST_CELL: usize = 17;
const KEYS: &str = "↑↓ select  tab hosts/jobs  / filter  c cancel  r retry  q quit";

pub fn all(frame: &mut Frame, screen: &Screen) {
    let (width, height) = (usize::from(frame.area().width), usize::from(frame.area().height));
    let (nodes, hosts) = (node_rows(screen, height / 2), host_lines(screen, width, height / 2));
    let host_rows = if nodes.is_empty() { hosts.len() } else { nodes.len() + 1 };
    let job_rows = (screen.jobs().count() + 2).min(height.saturating_sub(host_rows + 2) * 3 / 5);
    let lengths = [host_rows + 1, job_rows].map(|length| Constraint::Length(length as u16));
    let [top, middle, bottom, keys] =
        Layout::vertical([lengths[0], lengths[1], Constraint::Fill(1), Constraint::Length(1)])
            .areas(frame.area());
    let top = pane(frame, top, host_title(screen), screen.scrolls_hosts);
    if nodes.is_empty() {
        frame.render_widget(Paragraph::new(hosts), top);
    } else {
        table(frame, top, &nodes::TITLES, nodes.iter().map(|cells| &cells[..]).collect(), None);
    }
    let middle = pane(frame, middle, job_title(screen), !screen.scrolls_hosts);
    job_table(frame, middle, screen);

    let row = screen.selected();
    let log = screen.log.as_ref().filter(|(id, _)| row.is_some_and(|row| row.id == *id));
    let log = log.map_or(&[][..], |(_, lines)| lines);
    let last = log[log.len().saturating_sub(usize::from(bottom.height).saturating_sub(1))..].iter();
    let title = row.map_or("log".into(), |row| format!("log of {}", row.label));
    let bottom = pane(frame, bottom, title, false);
    frame.render_widget(Paragraph::new(Vec::from_iter(last.map(|line| Line::raw(line.as_str())))), bottom);

    let line = match (&screen.mode, &screen.message) {
        (Mode::Asking(_, label), _) => format!("cancel {label}? y/n").bold().yellow(),
        (Mode::Filtering, _) => format!("filter: {}_", screen.filter).bold(),
        (_, Some(message)) => text::printable(message).bold(),
        _ if !screen.filter.is_empty() => format!("filter: {} (esc clears it)  {KEYS}", screen.filter).dim(),
        _ => KEYS.dim(),
    };
    frame.render_widget(line, keys);
}

/// Draws the title, and returns the area under it.
fn pane(frame: &mut Frame, area: Rect, title: String, has_keys: bool) -> Rect {
    let title = Span::raw(format!("{title} ")).not_dim();
    let block = Block::new().borders(Borders::TOP).border_style(Style::new().dim());
    frame.render_widget(block.clone().title(if has_keys { title.bold() } else { title }), area);
    block.inner(area)
}

fn host_title(screen: &Screen) -> String {
    let hosts = screen.all_hosts().iter().filter(|host| screen.why_outdated(host).is_none());
    let has_bars = screen.all_hosts().iter().any(|host| !host.loads.is_empty());
    let bars = if has_bars { ", load by the minute" } else { "" };
    let (free, preemptible, all) =
        hosts.filter_map(|host| host.report.as_ref()).fold((0, 0, 0), |sum, report| {
            (sum.0 + report.free(), sum.1 + report.preemptible(), sum.2 + report.gpus.len())
        });
    let to_be_had = if preemptible > 0 { format!(", {preemptible} pre-emptible (~)") } else { String::new() };
    format!(
        "{free} of {} free on {}{to_be_had}{bars}",
        count(all, "GPU"),
        count(screen.all_hosts().len(), "host")
    )
}

fn job_title(screen: &Screen) -> String {
    let number = |status| screen.all_jobs().iter().filter(|row| row.status == status).count();
    format!(
        "{} running, {} queued",
        number(Status::Running) + number(Status::Starting),
        number(Status::Queued)
    )
}

fn host_lines(screen: &Screen, width: usize, most: usize) -> Vec<Line<'static>> {
    let hosts = screen.hosts();
    let names = hosts.iter().map(|host| host.name.len()).max().unwrap_or(0) + 1;
    let cards =
        hosts.iter().filter_map(|host| Some(host.report.as_ref()?.gpus.len())).max().unwrap_or(0).max(1);
    let room = width.saturating_sub(names);
    let columns =
        [cards, 8, 4, 2].into_iter().find(|&columns| columns <= cards && columns * NARROWEST_CELL <= room);
    let (columns, mut lines) = (columns.unwrap_or(1), Vec::new());
    for (at, host) in hosts.iter().enumerate().skip(screen.first_host) {
        let (why_outdated, mut own) = (screen.why_outdated(host), Vec::new());
        for gpus in host.report.iter().flat_map(|report| report.gpus.chunks(columns)) {
            own.push(gpus.iter().flat_map(|gpu| card(host, gpu, room / columns)).collect());
        }
        let nothing = if host.report.is_some() { "has no GPU" } else { "being asked" };
        let remark = why_outdated.as_deref().or(own.is_empty().then_some(nothing));
        own.extend(remark.map(|remark| vec![Span::raw(text::printable(remark))]));
        if lines.len() + own.len() + usize::from(at + 1 < hosts.len()) > most && !lines.is_empty() {
            lines.push(format!("{} more: tab, then ↓", count(hosts.len() - at, "host")).dim().into());
            break;
        }
        for (number, mut spans) in own.into_iter().enumerate() {
            spans.insert(0, format!("{:names$}", if number == 0 { &host.name } else { "" }).into());
            spans
                .iter_mut()
                .filter(|_| why_outdated.is_some())
                .for_each(|span| span.style = Style::new().dim());
            lines.push(spans.into());
        }
    }
    lines
}

fn card(host: &HostPane, report: &GpuReport, width: usize) -> [Span<'static>; 2] {
    let (gpu, is_wide) = (&report.gpu, width >= 28);
    let mark = mark_of(report.state).map_or(String::new(), |(mark, _)| mark.into());
    let memory = if is_wide { format!("{:>3} ", short_size(gpu.memory_used_mb)) } else { String::new() };
    let figures = || format!("{:>4} {memory}{}", mark + &load_of(report), report.users.join(","));
    let words = word_for(report).unwrap_or_else(figures);
    let room = if is_wide { (width / 2).clamp(17, 26) } else { 10 };
    let (now, loads) = (Timestamp::now().minute(), host.loads.get(&gpu.uuid));
    let bar = |minute| {
        loads.and_then(|loads| loads.get(&minute)).map_or(UNKNOWN, |&tenths| BARS[usize::from(tenths)])
    };
    let minutes = (width.saturating_sub(room + 2) as i64).min(GpuUpdate::MINUTES);
    let style = convert(style_of_gpu(report.state));
    let words = text::clipped(&text::printable(&words), room);
    let words = words.unicode_pad(room + 1, Alignment::Left, false);
    [
        Span::styled((now - minutes + 1..=now).map(bar).collect::<String>(), style.cyan()),
        Span::styled(format!(" {words}"), style),
    ]
}

fn job_table(frame: &mut Frame, area: Rect, screen: &Screen) {
    let most = usize::from(area.height).saturating_sub(1);
    let selected = screen.selected().map(|row| &row.id);
    let at = screen.jobs().position(|row| Some(&row.id) == selected).unwrap_or(0);
    let first = at.saturating_sub(most / 2).min(screen.jobs().count().saturating_sub(most));
    let rows = screen.jobs().skip(first).take(most).map(|row| &row.cells[..]).collect();
    table(
        frame,
        area,
        &["JOB", "USER", "NAME", "STATE", "WHERE", "TIME", "WHY"],
        rows,
        selected.map(|_| at.saturating_sub(first)),
    );
}

/// The rows of a cluster's nodes, whose cards have no known load.
fn node_rows(screen: &Screen, most: usize) -> Vec<[Cell; 8]> {
    let cells = |host: &HostPane| {
        let report = host.report.as_ref()?;
        let mut cells = nodes::cells(report.node.as_ref()?, report);
        cells.iter_mut().filter(|_| screen.why_outdated(host).is_some()).for_each(|cell| cell.style = FAINT);
        Some(cells)
    };
    screen.hosts().into_iter().skip(screen.first_host).filter_map(cells).take(most.max(2) - 1).collect()
}

fn table(frame: &mut Frame, area: Rect, titles: &[&str], rows: Vec<&[Cell]>, selected: Option<usize>) {
    // The last column takes what the others leave.
    let width = |at: usize| match rows
        .iter()
        .map(|cells| cells[at].text.width())
        .fold(titles[at].len(), usize::max)
    {
        _ if at + 1 == titles.len() => Constraint::Fill(1),
        width => Constraint::Length(width as u16),
    };
    let row = |cells: &&[Cell]| {
        Row::new(cells.iter().map(|cell| Span::styled(cell.text.clone(), convert(cell.style))))
    };
    let table = Table::new(rows.iter().map(row), (0..titles.len()).map(width))
        .header(Row::new(titles.iter().copied()).dim())
        .column_spacing(2)
        .row_highlight_style(Style::new().bold())
        .highlight_symbol("> ")
        .highlight_spacing(HighlightSpacing::Always);
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(selected));
}

fn convert(style: anstyle::Style) -> Style {
    match style.get_fg_color() {
        Some(anstyle::Color::Ansi(colour)) => Style::new().fg(match colour {
            AnsiColor::Red => Color::Red,
            AnsiColor::Green => Color::Green,
            AnsiColor::Yellow => Color::Yellow,
            AnsiColor::Magenta => Color::Magenta,
            _ => Color::Cyan,
        }),
        _ if style.get_effects().contains(anstyle::Effects::DIMMED) => Style::new().dim(),
        _ => Style::new(),
    }
}
