//! Writes the file that a container with a view has under the name of one of the driver's libraries.
//!
//! It has no code. It needs the share's library and then the driver's, so the loader takes each function from the first
//! of those that has it. A linker does not look so far, and would find nothing to link a program with. So the file lists
//! all of the driver's functions in its symbol table, which linkers read, and none in its hash table, which loaders read.

use std::path::Path;

use anyhow::Context;
use object::Endianness;
use object::elf::*;
use object::write::elf::{Sym, Writer};

use super::library_file::{
    PAGE, Tables, add_names, exports, reserve_sections, segment, write_dynamic, write_headers, write_section_headers,
};

/// The file that stands for `library`, and has the loader load the files `needed` in this order.
pub fn write(library: &Path, soname: &str, needed: &[&str]) -> anyhow::Result<Vec<u8>> {
    let (machine, functions) = exports(library).with_context(|| format!("reading {}", library.display()))?;
    let mut bytes = Vec::new();
    let mut writer = Writer::new(Endianness::Little, true, &mut bytes);

    let names = add_names(&mut writer, soname, needed);
    let symbols = Vec::from_iter(functions.iter().map(|name| writer.add_dynamic_string(name.as_bytes())));
    writer.reserve_null_dynamic_symbol_index();
    for _ in &symbols {
        writer.reserve_dynamic_symbol_index();
    }
    let text = reserve_sections(&mut writer);

    writer.reserve_file_header();
    writer.reserve_program_headers(3);
    let symbol_count = writer.dynamic_symbol_count();
    let code = writer.reserve(1, 1) as u64;
    let tables = Tables::reserve(&mut writer, 1);
    let mut numbers = tables.entries(&mut writer);
    numbers.push((DT_NULL, 0));
    let dynamic = writer.reserve_dynamic(names.len() + numbers.len()) as u64;
    let end = writer.reserved_len() as u64;
    writer.reserve_shstrtab();
    writer.reserve_section_headers();

    let segments = [
        segment(PT_LOAD, PF_R | PF_W, 0..end, PAGE),
        segment(PT_DYNAMIC, PF_R | PF_W, dynamic..end, 8),
        segment(PT_GNU_STACK, PF_R | PF_W, 0..0, 16),
    ];
    write_headers(&mut writer, machine, &segments)?;
    writer.write(&[0]);
    writer.write_hash(1, symbol_count, |_| None);
    writer.write_null_dynamic_symbol();
    for name in symbols {
        writer.write_dynamic_symbol(&Sym {
            name: Some(name),
            section: Some(text.index),
            st_info: STB_GLOBAL << 4 | STT_FUNC,
            st_other: STV_DEFAULT,
            st_shndx: 0,
            st_value: code,
            st_size: 1,
        });
    }
    writer.write_dynstr();
    write_dynamic(&mut writer, &names, &numbers)?;
    writer.write_shstrtab();
    write_section_headers(&mut writer, &text, code..code + 1, 1, &tables, dynamic);
    Ok(bytes)
}
