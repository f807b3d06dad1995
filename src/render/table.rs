//! Columns of text. On a terminal the last one is cut to fit.

use anstream::adapter::strip_str;
use anstyle::Style;
use comfy_table::presets;
use gpudibs_client::failure::Result;
use gpudibs_pool::text;
use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

use crate::output::{self, FAINT, PLAIN};

const GAP: u16 = 2;
/// Stands where a row's last cell goes. No cell has it, since it is a control character.
const LAST_CELL: &str = "\u{1}";
/// With less room than this, the last column wraps.
const NARROWEST_LAST: usize = 12;

pub struct Cell {
    pub text: String,
    pub style: Style,
}

pub fn cell(text: impl AsRef<str>) -> Cell {
    styled(PLAIN, text)
}

pub fn styled(style: Style, text: impl AsRef<str>) -> Cell {
    Cell { text: text::printable(text.as_ref()), style }
}

#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<Cell>>,
    cuts: bool,
}

impl Table {
    /// A list under a header. Without one, use `default`, which cuts nothing.
    pub fn new(header: &[&str]) -> Table {
        Table { rows: vec![header.iter().map(|title| styled(FAINT, title)).collect()], cuts: true }
    }

    /// A row may be shorter than the others. Its last cell then runs on across the rest.
    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.rows.push(cells.into_iter().collect());
    }

    pub fn print(&self) -> Result<()> {
        let terminal = terminal_size::terminal_size_of(std::io::stdout()).filter(|_| self.cuts);
        output::styled(&self.render(terminal.map(|(width, _)| width.0.into())))
    }

    /// A row's last cell must not widen its column, so the other cells are laid out without it.
    fn render(&self, screen: Option<usize>) -> String {
        let mut layout = comfy_table::Table::new();
        layout.load_preset(presets::NOTHING);
        let last_of = |row: &[Cell]| row.iter().rposition(|cell| !cell.text.is_empty()).unwrap_or(0);
        for row in &self.rows {
            let before =
                row[..last_of(row)].iter().map(|Cell { text, style }| format!("{style}{text}{style:#}"));
            // A cell that is last only because those after it are empty still counts for its column.
            let last = row
                .get(last_of(row))
                .filter(|_| last_of(row) + 1 < row.len())
                .map_or(0, |cell| cell.text.width());
            layout.add_row(
                before.chain([format!("{LAST_CELL}{}", " ".repeat(last.saturating_sub(LAST_CELL.width())))]),
            );
        }
        for column in layout.column_iter_mut() {
            column.set_padding((0, GAP));
        }

        let line =
            |(line, row): (String, &Vec<Cell>)| {
                let start = line.split(LAST_CELL).next().unwrap_or_default();
                let Some(Cell { text, style }) = row.get(last_of(row)) else { return "\n".into() };
                let left = |screen: usize| screen.saturating_sub(strip_str(start).to_string().width());
                let room = screen.map_or(usize::MAX, |screen| {
                    if left(screen) < NARROWEST_LAST { screen } else { left(screen) }
                });
                format!("{start}{style}{}{style:#}\n", cut(text, room))
            };
        layout.lines().zip(&self.rows).map(line).collect()
    }
}

fn cut(text: &str, room: usize) -> String {
    if text.width() <= room {
        text.into()
    } else {
        format!("{}…", text.unicode_truncate(room.saturating_sub(1)).0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_display_width_and_the_last_is_cut_to_the_screen() {
        let mut table = Table::default();
        table.row([cell("名前"), cell("a"), cell("x".repeat(50))]);
        table.row([cell("b"), cell("c\x1b"), cell("")]);
        table.row([cell("d"), cell("runs on")]);
        assert_eq!(table.render(Some(40)), format!("名前  a  {}…\nb     c\nd     runs on\n", "x".repeat(30)));
    }
}
