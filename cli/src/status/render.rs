//! Draws the status: GPU by GPU for a few nodes, node by node for more.

use anstyle::{AnsiColor, Style};
use tessera_allocator::capacity::Capacity;
use tessera_api::lending::Standing;

use super::layout::Column;
use super::{GpuView, NodeView, Piece, Report};
use crate::output::{BOLD, GREEN, RED, YELLOW, count, gpus, paint, plain, table};

/// Four cells for each of a GPU's seven compute slices.
const BAR: usize = 28;
const MOST_GPUS_IN_DETAIL: usize = 64;
const MOST_NODES: usize = 25;
const MOST_OWNERS: usize = 8;
const PIECES: [Style; 3] =
    [AnsiColor::Cyan.on_default(), AnsiColor::Blue.on_default(), AnsiColor::Magenta.on_default()];

fn letter(position: usize) -> char {
    ('a'..='z').chain('A'..='Z').nth(position % 52).unwrap_or('a')
}

fn piece_style(position: usize) -> Style {
    PIECES[position % PIECES.len()]
}

/// A bar with each slice at its place, so that the holes between slices show.
fn bar_of_slices(columns: &[Column], capacity: Capacity) -> String {
    let draw = |(position, column): (usize, &Column)| {
        let (symbol, style) = match *column {
            Column::Piece(piece) => (letter(piece), piece_style(piece)),
            _ if capacity.unavailable > 0.0 => ('!', RED),
            Column::Free if capacity.fragmented > 0.0 => ('.', GREEN),
            Column::Free | Column::Stranded => ('~', YELLOW),
        };
        let cells = (position + 1) * BAR / columns.len() - position * BAR / columns.len();
        paint(style, symbol.to_string().repeat(cells))
    };
    format!("[{}]", String::from_iter(columns.iter().enumerate().map(draw)))
}

/// A run of one symbol in a GPU's bar.
struct Stretch {
    symbol: char,
    style: Style,
    /// How much of the GPU it stands for.
    size: f64,
    least_cells: usize,
}

/// Each stretch ends where the sum so far does, so rounding never adds up. A piece gets a cell if there is one left.
fn bar(gpu: &GpuView) -> String {
    if let Some(columns) = &gpu.columns {
        return bar_of_slices(columns, gpu.capacity);
    }
    let Capacity { free, fragmented, stranded, unavailable, .. } = gpu.capacity;
    let pieces = gpu.allocations.iter().enumerate().map(|(position, piece)| Stretch {
        symbol: letter(position),
        style: piece_style(position),
        size: piece.gpus,
        least_cells: 1,
    });
    let rest = [
        Stretch { symbol: '.', style: GREEN, size: free + fragmented, least_cells: 0 },
        Stretch { symbol: '~', style: YELLOW, size: stranded, least_cells: 0 },
        Stretch { symbol: '!', style: RED, size: unavailable, least_cells: 0 },
    ];
    let mut text = String::new();
    let mut sum = 0.0;
    let mut drawn = 0;
    for Stretch { symbol, style, size, least_cells } in pieces.chain(rest) {
        sum += size;
        let end = ((sum * BAR as f64).round() as usize).max(drawn + least_cells).min(BAR);
        text += &paint(style, symbol.to_string().repeat(end - drawn));
        drawn = end;
    }
    format!("[{text}{:1$}]", "", BAR - drawn)
}

fn owner(piece: &Piece) -> String {
    match &piece.pods[..] {
        [] => format!("{}/{} (claim, no pod yet)", piece.namespace, piece.claim),
        [first, others @ ..] if others.len() >= 3 => format!("{}/{first} and {} more", piece.namespace, others.len()),
        pods => format!("{}/{}", piece.namespace, pods.join(",")),
    }
}

/// Such as ` (suspended)`.
fn loan(piece: &Piece) -> String {
    let standing = piece.lending.as_ref().map(|pod| pod.standing).filter(|standing| *standing != Standing::Running);
    match standing {
        Some(standing) if piece.lent => format!(" (guest, {standing})"),
        Some(standing) => format!(" ({standing})"),
        None if piece.lent => " (guest)".into(),
        None => String::new(),
    }
}

fn models(node: &NodeView) -> String {
    let describe = |alike: &[GpuView]| {
        let model = &alike[0].model;
        match node.left_out.iter().filter(|other| *other == model).count() {
            0 => format!("{} x {model}", alike.len()),
            left_out => {
                let shown = node.gpus.iter().filter(|gpu| gpu.model == *model).count();
                format!("{} of {} x {model}", alike.len(), shown + left_out)
            }
        }
    };
    plain(&Vec::from_iter(node.gpus.chunk_by(|left, right| left.model == right.model).map(describe)).join(", "))
}

fn state_of(gpu: &GpuView) -> String {
    match (&gpu.reserved_for, gpu.state) {
        (Some(pod), "saved") => format!("saved for {}", plain(pod)),
        (Some(pod), state) => format!("{state}, saved for {}", plain(pod)),
        (None, state) => state.into(),
    }
}

fn percent(part: f64) -> String {
    format!("{:.0}%", part * 100.0)
}

/// The cells PIECE, OWNER and DEVICE of each of a GPU's rows. There is at least one row.
fn piece_cells(gpu: &GpuView, wide: bool) -> Vec<[String; 3]> {
    if gpu.allocations.is_empty() {
        return vec![[String::new(), String::new(), gpu.name.clone()]];
    }
    let shown = if wide { usize::MAX } else { MOST_OWNERS };
    let mut rows = Vec::new();
    for (position, piece) in gpu.allocations.iter().enumerate().take(shown) {
        let label = format!("{} {}", paint(piece_style(position), letter(position)), piece.size);
        rows.push([label, owner(piece) + &loan(piece), piece.device.clone()]);
    }
    if gpu.allocations.len() > shown {
        rows.push([String::new(), format!("and {} more", gpu.allocations.len() - shown), String::new()]);
    }
    rows
}

/// One row for each piece. Only the first has the cells about the GPU as a whole.
fn gpu_rows(gpu: &GpuView, wide: bool) -> Vec<Vec<String>> {
    let Capacity { free, fragmented, stranded, .. } = gpu.capacity;
    let style = if gpu.state == "ok" {
        GREEN
    } else if gpu.fault.is_some() {
        RED
    } else {
        YELLOW
    };
    let mut of_gpu = vec![
        gpu.index.to_string(),
        bar(gpu),
        paint(style, state_of(gpu)),
        percent(free + fragmented),
        percent(stranded),
    ];
    let mut rows = Vec::new();
    for of_piece in piece_cells(gpu, wide) {
        rows.push([of_gpu.as_slice(), &of_piece].concat());
        of_gpu.fill(String::new());
    }
    rows
}

fn in_detail(node: &NodeView, wide: bool) -> String {
    let mut text = paint(BOLD, &node.name);
    if !node.driver_version.is_empty() {
        let models = if node.gpus.is_empty() { "no GPU".into() } else { models(node) };
        text += &format!(": {models}, driver {}, CUDA {}", plain(&node.driver_version), plain(&node.cuda_version));
    }
    text += "\n";
    if let Some(why) = &node.offline {
        text += &format!("{}\n", paint(RED, format!("The node {}", plain(why))));
    }
    if !node.gpus.is_empty() {
        let mut header = vec!["GPU", "USE", "STATE", "FREE", "STRANDED", "PIECE", "OWNER"];
        if wide {
            header.push("DEVICE");
        }
        text += &table(&header, node.gpus.iter().flat_map(|gpu| gpu_rows(gpu, wide)));
    }
    for gpu in &node.gpus {
        if let Some(why) = &gpu.fault {
            text += &format!("GPU {} is unhealthy: {}\n", gpu.index, plain(why));
        }
    }
    for note in &node.notes {
        text += &format!("Note: {}\n", plain(note));
    }
    text + "\n"
}

fn needs_attention(node: &NodeView) -> bool {
    let is_held_back =
        |gpu: &GpuView| gpu.capacity.unavailable > 0.0 || gpu.fault.is_some() || gpu.reserved_for.is_some();
    node.offline.is_some() || !node.notes.is_empty() || node.gpus.iter().any(is_held_back)
}

/// A GPU in one character.
fn symbol(gpu: &GpuView) -> String {
    let Capacity { free, fragmented, stranded, unavailable, .. } = gpu.capacity;
    if unavailable > 0.0 || gpu.fault.is_some() {
        paint(RED, '!')
    } else if free > 0.0 {
        paint(GREEN, '.')
    } else if fragmented > 0.0 {
        paint(PIECES[0], '+')
    } else if stranded > 0.05 {
        paint(YELLOW, '~')
    } else {
        "#".into()
    }
}

fn in_brief(all: &[NodeView]) -> String {
    let mut nodes = Vec::from_iter(all);
    if all.len() > MOST_NODES {
        let rank = |node: &NodeView| {
            (needs_attention(node), (node.capacity.stranded * 100.0) as u32, (node.capacity.free * 100.0) as u32)
        };
        nodes.sort_by_key(|node| std::cmp::Reverse(rank(node)));
        nodes.truncate(MOST_NODES);
    }

    let row = |node: &&NodeView| {
        let state = match node.gpus.iter().find(|gpu| gpu.state != "ok") {
            Some(gpu) => state_of(gpu),
            None if node.offline.is_some() => "offline".into(),
            None => "ok".into(),
        };
        let Capacity { free, fragmented, stranded, .. } = node.capacity;
        vec![
            node.name.clone(),
            node.gpus.iter().map(symbol).collect(),
            state,
            gpus(free + fragmented),
            gpus(stranded),
            models(node),
        ]
    };
    let more = match all.len() - nodes.len() {
        0 => String::new(),
        left => format!("and {}, with less amiss, stranded or free\n", count(left, "more node")),
    };
    table(&["NODE", "GPUS", "STATE", "FREE", "STRANDED", "MODELS"], nodes.iter().map(row))
        + &more
        + "# full  + partly free  . free  ~ stranded  ! unavailable. For one node's owners: kubectl gpu status NODE\n\n"
}

fn capacity_row(name: &str, capacity: &Capacity) -> Vec<String> {
    let mut row = vec![plain(name), gpus(capacity.total)];
    row.extend(capacity.parts().map(|(_, part)| gpus(part)));
    row
}

pub fn report(report: &Report, wide: bool, named: bool) -> String {
    let is_small = report.capacity.total as usize <= MOST_GPUS_IN_DETAIL && report.nodes.len() <= MOST_NODES;
    let nodes = if wide || named || is_small {
        report.nodes.iter().map(|node| in_detail(node, wide)).collect()
    } else {
        in_brief(&report.nodes)
    };
    let mut rows = Vec::from_iter(report.models.iter().map(|(model, capacity)| capacity_row(model, capacity)));
    if report.models.len() > 1 {
        rows.push(capacity_row("All", &report.capacity));
    }
    nodes + &table(&["MODEL", "GPUS", "ALLOCATED", "FREE", "FRAGMENTED", "STRANDED", "UNAVAILABLE"], rows)
}
