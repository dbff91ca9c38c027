extends: paper
rows:
  pafpn:
    title: with a bottom-up path
    against: 1c
    settings:
      pyramid: {module: "necks.py:PAFPN"}
    mmdet: {model.neck.type: PAFPN}  # optional: how MMDetection runs this row
