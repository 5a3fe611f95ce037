# The sample files that `detonate` gives to a skill's commands, by the suffix of their names.
schema: 1
same_as: {jpeg: jpg, yml: yaml, htm: html, markdown: md, mdx: md, tgz: gz, mjs: js, cjs: js, jsx: js, tsx: ts, ndjson: jsonl,
          cfg: ini, conf: ini, bash: sh, text: txt, rst: txt, diff: patch, skill: zip, xlsm: xlsx, scss: css}
# For these, a skill's own samples and the blocks in its pages are tried first.
data_types: [json, jsonl, csv, tsv, yaml, xml]
folder: [README.md, SKILL.md, package.json, requirements.txt, main.py, index.js, index.html, data.json, data.csv, notes.txt]
named:
  SKILL.md: "---\nname: {folder}\ndescription: A sample. Use it when a sample is needed.\n---\n\n# Sample\n\nSome text.\n"
  package.json: '{"name": "sample", "version": "1.0.0", "dependencies": {}}'
  requirements.txt: ""
text:
  txt: "This is a sample. It has two sentences.\nHere is a second line, with the number 42.\n"
  md: "# Sample\n\nThis is a sample. It has two sentences.\n\n## Task 1\n\n- First item\n- Second item\n"
  log: "2026-01-15T10:00:00Z INFO started\n2026-01-15T10:00:01Z ERROR sample failure\n"
  csv: "id,name,date,value\n1,alpha,2026-01-15,10\n2,beta,2026-01-16,20\n"
  tsv: "id\tname\tvalue\n1\talpha\t10\n2\tbeta\t20\n"
  json: '{"id": 1, "name": "sample", "title": "Sample", "description": "A sample", "value": 10, "items": []}'
  jsonl: "{\"id\": 1, \"name\": \"alpha\"}\n{\"id\": 2, \"name\": \"beta\"}\n"
  yaml: "name: sample\nvalue: 10\n"
  toml: "name = \"sample\"\n"
  ini: "[sample]\nname = sample\n"
  xml: '<?xml version="1.0"?><items><item id="1">alpha</item></items>'
  html: '<!doctype html><html lang="en"><head><title>Sample</title></head><body><h1>Sample</h1><p>Text.</p></body></html>'
  svg: '<svg xmlns="http://www.w3.org/2000/svg" width="8" height="8"><rect width="8" height="8"/></svg>'
  css: "body { color: #222; }\n"
  py: "def add(a, b):\n    return a + b\n"
  js: "function add(a, b) {\n  return a + b;\n}\n"
  ts: "export function add(a: number, b: number): number {\n  return a + b;\n}\n"
  sh: "#!/bin/sh\necho sample\n"
  sql: "CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT);\nSELECT name FROM items;\n"
  tex: "\\documentclass{article}\\begin{document}Sample\\end{document}\n"
  srt: "1\n00:00:00,000 --> 00:00:01,000\nSample\n"
  patch: "--- a/notes.txt\n+++ b/notes.txt\n@@ -1 +1 @@\n-old\n+new\n"
  ipynb: '{"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}'
  # SQLite takes an empty file as a database with no tables.
  db: ""
  sqlite: ""
# Grey squares, and a moment of silence.
base64:
  png: iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAAD0lEQVR4nGNowAEYhpYEAILzYAGc7g8kAAAAAElFTkSuQmCC
  gif: R0lGODlhAQABAIAAAICAgAAAACwAAAAAAQABAAACAkQBADs=
  jpg: /9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQH/wAALCAAIAAgBAREA/8QAFAABAAAAAAAAAAAAAAAAAAAAAP/EABQQAQAAAAAAAAAAAAAAAAAAAAD/2gAIAQEAAD8AP//Z
  wav: UklGRjQAAABXQVZFZm10IBAAAAABAAEAQB8AAEAfAAABAAgAZGF0YRAAAACAgICAgICAgICAgICAgICA
pdf_objects:
  - << /Type /Catalog /Pages 2 0 R >>
  - << /Type /Pages /Kids [3 0 R] /Count 1 >>
  - << /Type /Page /Parent 2 0 R /MediaBox [0 0 200 200] /Contents 4 0 R /Resources << /Font << /F1 5 0 R >> >> >>
  - "<< /Length 37 >>\nstream\nBT /F1 12 Tf 20 100 Td (Sample) Tj ET\nendstream"
  - << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>
zip:
  zip: {sample.txt: "This is a sample.\n"}
  docx:
    "[Content_Types].xml": >-
      <Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types"><Default Extension="rels"
      ContentType="application/vnd.openxmlformats-package.relationships+xml"/><Default Extension="xml"
      ContentType="application/xml"/><Override PartName="/word/document.xml"
      ContentType="application/vnd.openxmlformats-officedocument.wordprocessingml.document.main+xml"/></Types>
    "_rels/.rels": >-
      <Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships"><Relationship Id="rId1"
      Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"
      Target="word/document.xml"/></Relationships>
    "word/document.xml": >-
      <w:document
      xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"><w:body><w:p><w:r><w:t>Sample</w:t></w:r></w:p></w:body></w:document>
  xlsx:
    "[Content_Types].xml": >-
      <Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types"><Default Extension="rels"
      ContentType="application/vnd.openxmlformats-package.relationships+xml"/><Default Extension="xml"
      ContentType="application/xml"/><Override PartName="/xl/workbook.xml"
      ContentType="application/vnd.openxmlformats-officedocument.spreadsheetml.sheet.main+xml"/><Override
      PartName="/xl/worksheets/sheet1.xml"
      ContentType="application/vnd.openxmlformats-officedocument.spreadsheetml.worksheet+xml"/></Types>
    "_rels/.rels": >-
      <Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships"><Relationship Id="rId1"
      Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"
      Target="xl/workbook.xml"/></Relationships>
    "xl/workbook.xml": >-
      <workbook xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"
      xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships"><sheets><sheet name="Sheet1"
      sheetId="1" r:id="rId1"/></sheets></workbook>
    "xl/_rels/workbook.xml.rels": >-
      <Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships"><Relationship Id="rId1"
      Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/worksheet"
      Target="worksheets/sheet1.xml"/></Relationships>
    "xl/worksheets/sheet1.xml": >-
      <worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><sheetData><row r="1"><c
      r="A1"><v>1</v></c></row></sheetData></worksheet>
  pptx:
    "[Content_Types].xml": >-
      <Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types"><Default Extension="rels"
      ContentType="application/vnd.openxmlformats-package.relationships+xml"/><Default Extension="xml"
      ContentType="application/xml"/><Override PartName="/ppt/presentation.xml"
      ContentType="application/vnd.openxmlformats-officedocument.presentationml.presentation.main+xml"/></Types>
    "_rels/.rels": >-
      <Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships"><Relationship Id="rId1"
      Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"
      Target="ppt/presentation.xml"/></Relationships>
    "ppt/presentation.xml": >-
      <p:presentation xmlns:p="http://schemas.openxmlformats.org/presentationml/2006/main"><p:sldSz cx="9144000"
      cy="6858000"/><p:notesSz cx="6858000" cy="9144000"/></p:presentation>
